"""The shell around the core: gRPC, HTTP, the store and the clock."""
