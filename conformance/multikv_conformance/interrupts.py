"""Work that a signal must not cut short, and the processes that it must reach or spare."""

import atexit
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
DEBUGGING = "debugging"  # a file in the supervisor's folder, while Ctrl-C belongs to a debugger


class Supervision(NamedTuple):
    """`folder` lasts as long as the supervisor. `lost` is the id and status of its first child."""

    folder: Path
    lost: tuple[int, int] | None = None


@contextmanager
def held_interrupts() -> Iterator[None]:
    """The signals take effect when the block ends. A process started in it never gets Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    heeded = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {each: signal.signal(each, lambda number, _: held.append(number)) for each in heeded}
    # Only the mask is inherited, and only the handler holds back what other threads receive.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]) if os.name == "posix" else None
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if held:
            signal.raise_signal(held[0])


def end_at_exit(workers: Iterable[int]) -> Callable[[], None]:
    """Ends these child processes if this one exits first. The result calls that off."""
    ids = list(workers)

    def end() -> None:
        for worker in ids:
            with suppress(OSError):
                os.kill(worker, signal.SIGTERM)
        for worker in ids:
            with suppress(OSError):
                os.waitpid(worker, 0)

    atexit.register(end)
    return lambda: atexit.unregister(end)
