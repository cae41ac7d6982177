"""The `multikv` command: parse, call, print."""

import atexit
import gc
import sys

# Planning takes a fraction of a second, and collecting while modules load and unload would be
# much of it.
gc.set_threshold(100_000)


@atexit.register
def _skip_the_last_collection() -> None:
    if "torch" not in sys.modules:  # or the bindings that come with it would report leaks
        gc.freeze()
