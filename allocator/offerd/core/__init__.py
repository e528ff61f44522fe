"""Every decision, and no I/O. `offerd.core.allocator.Allocator` is the way in."""
