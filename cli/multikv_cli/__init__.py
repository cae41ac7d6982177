"""The `multikv` command: parse, call, print."""

import gc

# Planning takes a fraction of a second, and collecting while modules load would be much of it.
gc.set_threshold(100_000)
