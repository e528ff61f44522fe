"""Finding GPUs, watching who uses them, and giving them to tasks."""
