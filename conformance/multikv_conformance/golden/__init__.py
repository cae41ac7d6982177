"""Golden files: recording them, checking a backend against them, and those that we ship."""
