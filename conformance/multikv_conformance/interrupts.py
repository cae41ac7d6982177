"""Work that Ctrl-C must not cut short, and workers that it must not reach."""

import atexit
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def held_interrupts() -> Iterator[None]:
    """Ctrl-C takes effect when the block ends. A process started within it never gets one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    # Only the mask is inherited, and only the handler holds back what other threads receive.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]) if os.name == "posix" else None
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if held:
            signal.raise_signal(signal.SIGINT)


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
