"""The `multikv` command: parse, call, print."""
