"""Traces: their files, the shadow memory that follows one, and the events of an allocator."""
