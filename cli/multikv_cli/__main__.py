"""The process of the `multikv` command, and how Ctrl-C ends it."""

import atexit
import os
import signal
import sys
from contextlib import suppress

_CLEAN_UP_SECONDS = 5
_CLEAR_PROGRESS_BAR = b"\r\x1b[2K\x1b[?25h"


def run() -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupt)
    from multikv_cli.main import main

    main()


def _interrupt(*_: object) -> None:
    """Exits here and now, after what `atexit` holds: engines, workers and scratch folders.

    A `KeyboardInterrupt` would be swallowed by a callback of numba's compiler, and abort the
    process inside torch's import.
    """
    signal.signal(signal.SIGINT, _exit)
    if sys.platform != "win32":
        signal.signal(signal.SIGALRM, _exit)
        signal.alarm(_CLEAN_UP_SECONDS)
    with suppress(OSError):
        os.write(2, _CLEAR_PROGRESS_BAR * os.isatty(2) + b"multikv: interrupted\n")
    try:
        silence = os.open(os.devnull, os.O_WRONLY)
        os.dup2(silence, 1)
        os.dup2(silence, 2)
        atexit._run_exitfuncs()
    finally:
        _exit()


def _exit(*_: object) -> None:
    os._exit(128 + signal.SIGINT)


if __name__ == "__main__":
    run()
