"""The `multikv` command: parse, call, print."""

import atexit
import gc

# Most commands end within a second, and collecting while modules load or unload is a part of it.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
