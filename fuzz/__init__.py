"""Fuzzing of everything that multikv reads. See docs/formats.md."""
