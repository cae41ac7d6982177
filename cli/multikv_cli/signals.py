"""How Ctrl-C, SIGTERM and SIGHUP end the command."""

import atexit
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from multikv_conformance.interrupts import SIGNALS

CLEAN_UP_SECONDS = 5


def handle(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    """A signal that is ignored, as under nohup, stays so."""
    for number in SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def interrupt(number: int, _frame: object) -> None:
    """Exits here and now, after what `atexit` holds: engines, workers and scratch folders.

    A `KeyboardInterrupt` would be swallowed by a callback of numba's compiler, and abort the
    process inside torch's import.
    """

    def leave(*_: object) -> None:
        os._exit(128 + number)

    handle(leave)
    if sys.platform != "win32":
        signal.signal(signal.SIGALRM, leave)
        signal.alarm(CLEAN_UP_SECONDS)
    say_interrupted()
    try:
        silence = os.open(os.devnull, os.O_WRONLY)
        os.dup2(silence, 1)
        os.dup2(silence, 2)
        atexit._run_exitfuncs()
    finally:
        leave()


def say_interrupted() -> None:
    clear_progress_bar()
    with suppress(OSError):
        os.write(2, b"multikv: interrupted\n")


def clear_progress_bar() -> None:
    with suppress(OSError):
        os.write(2, b"\r\x1b[2K\x1b[?25h" * os.isatty(2))
