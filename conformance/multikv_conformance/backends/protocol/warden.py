"""The parent of an engine. When multikv lets go or dies, it ends all that the engine started.

It runs as a script on the standard library alone: `warden.py SOCKET FOLDER COMMAND...`. On the
socket it sends STARTED and later the exit status, or else why the command cannot be started.
"""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

STARTED = b"+"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def watch(lifeline: socket.socket, command: list[str]) -> None:
    """Runs the command until the other end of `lifeline` closes."""
    adopt_orphans()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # a worker's mask is not for the engine
    try:
        engine = subprocess.Popen(command, process_group=0)
    except OSError as error:
        lifeline.sendall(str(error.strerror).encode())
        return
    os.closerange(0, 3)  # the pipes are the engine's alone, so that they close with it

    def report_exit() -> None:
        with suppress(OSError):
            lifeline.sendall(str(engine.wait()).encode())

    with suppress(OSError):
        lifeline.sendall(STARTED)
        threading.Thread(target=report_exit, daemon=True).start()
        lifeline.recv(1)
    with suppress(OSError):
        os.killpg(engine.pid, signal.SIGKILL)
    end_children()


def adopt_orphans() -> None:
    """They then come to this process, whatever session they are in."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def signal_when_orphaned(number: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def end_children(spared: Collection[int] = ()) -> None:
    """With `adopt_orphans`, that is all descendants."""
    while children := [child for child in own_children() if child not in spared]:
        for child in children:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def own_children() -> list[int]:
    children = []
    for process in Path("/proc").glob("[0-9]*/"):
        with suppress(OSError, IndexError):
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(process.name))
    return children


if __name__ == "__main__":
    try:
        watch(socket.socket(fileno=int(sys.argv[1])), sys.argv[3:])
    finally:
        shutil.rmtree(sys.argv[2], ignore_errors=True)
