"""An engine's process: lines in and out, each within a deadline and a size."""

import atexit
import os
import selectors
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from multikv_conformance.backends.protocol import warden
from multikv_conformance.machine import require_no_memory_kill
from multikv_contract import BadInput
from multikv_contract.limits import MAX_LOG_BYTES, MAX_TEXT_BYTES

SCRATCH_VARIABLE = "MULTIKV_SCRATCH"  # set by the supervisor, which removes that folder
_LOG_KEPT_BYTES, _LOG_LINES, _LOG_WIDTH = 2**14, 10, 300
_PIPE_BYTES = 2**16
_LAST_WORDS_SECONDS = 2.0


class Misbehaved(Exception):
    """What the process did in place of answering, as the end of a sentence."""


class EngineProcess:
    """`folder` is for files that the engine is given. It goes when the process does."""

    def __init__(self, command: str) -> None:
        words = _split(command)
        self.folder = Path(tempfile.mkdtemp(prefix="multikv-", dir=os.getenv(SCRATCH_VARIABLE)))
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            script = [warden.__file__, str(theirs.fileno()), str(self.folder)]
            self._warden = subprocess.Popen(
                [sys.executable, "-I", "-S", *script, *words],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        pipes = self._warden.stdin, self._warden.stdout, self._warden.stderr
        self._input, self._output, self._errors = (cast(IO[bytes], pipe) for pipe in pipes)
        self._selector = selectors.DefaultSelector()
        self._unsent, self._received, self._log = memoryview(b""), bytearray(), b""
        self._lines = self._logged = 0
        self._status: int | None = None
        self._closed_pipe = ""
        self.running = True
        atexit.register(self.stop)
        for pipe in (self._input, self._output, self._errors):
            os.set_blocking(pipe.fileno(), False)
        if (first := self._lifeline.recv(1)) != warden.STARTED:
            reason = (first + self._lifeline.recv(_PIPE_BYTES)).decode(errors="replace")
            self.stop()
            cause = f"{words[0]!r} cannot be started: {reason}{_quoting_hint(words)}"
            raise BadInput(cause, "--exec")
        self._selector.register(self._output, selectors.EVENT_READ, self._read_output)
        self._selector.register(self._errors, selectors.EVENT_READ, self._read_log)
        self._selector.register(self._lifeline, selectors.EVENT_READ, self._read_status)

    def exchange(self, request: bytes, seconds: float) -> bytes:
        """Sends one line and returns one. Raises `Misbehaved`."""
        self._unsent, self._logged = memoryview(request + b"\n"), 0
        self._write()
        if self._unsent:
            self._selector.register(self._input, selectors.EVENT_WRITE, self._write)
        self._wait(lambda: self._has_ended() or bool(self._lines and not self._unsent), seconds)
        if self._has_ended() and not self._lines:
            self._wait(lambda: self._status is not None, min(seconds, _LAST_WORDS_SECONDS))
            raise Misbehaved(self._ending())
        if self._unsent and not self._has_ended():
            raise Misbehaved(f"did not read its input within {seconds:g} s")
        if not self._lines:
            unended = ", though it wrote the start of a line" if self._received else ""
            raise Misbehaved(f"did not answer within {seconds:g} s{unended}")
        line, _, self._received = self._received.partition(b"\n")
        self._lines -= 1
        return bytes(line)

    def end_input(self, seconds: float) -> None:
        """Raises `Misbehaved` unless the process then exits with 0, and says no more."""
        self._forget(self._input)
        self._input.close()
        self._logged = 0
        self._wait(lambda: self._status is not None or bool(self._received), seconds)
        if self._received:
            raise Misbehaved(f"wrote {excerpt(self._received)}, which answers nothing")
        if self._status is None:
            raise Misbehaved(f"did not exit within {seconds:g} s")
        if self._status:
            raise Misbehaved(self._ending())

    def stop(self) -> None:
        """Ends the process and all its descendants."""
        if self.running:
            self.running = False
            atexit.unregister(self.stop)
            with suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_RDWR)
            self._warden.wait()
            self._keep_log(_read(self._errors) or b"")
            for each in (self._selector, self._lifeline, self._input, self._output, self._errors):
                each.close()

    def log(self) -> tuple[str, ...]:
        """The end of its stderr, under a heading."""
        if self.running:
            self._keep_log(_read(self._errors) or b"")
        lines = self._log.decode(errors="replace").strip().splitlines()[-_LOG_LINES:]
        half = _LOG_WIDTH // 2
        cut = [line if len(line) <= 2 * half else f"{line[:half]}…{line[-half:]}" for line in lines]
        return ("its stderr ends:", *cut) if cut else ("its stderr is empty",)

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_done() and (left := deadline - time.monotonic()) > 0:
            for key, _ in self._selector.select(min(left, 60)):
                key.data()

    def _has_ended(self) -> bool:
        return self._status is not None or bool(self._closed_pipe)

    def _ending(self) -> str:
        if self._status is None:
            return f"closed its {self._closed_pipe}"
        if self._status == -signal.SIGKILL:
            require_no_memory_kill()
        return ending(self._status)

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._input.fileno(), self._unsent) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._unsent, self._closed_pipe = memoryview(b""), "stdin"
            self._read_output()
        if not self._unsent:
            self._forget(self._input)

    def _read_output(self) -> None:
        data = _read(self._output)
        if data == b"":
            self._closed_pipe = "stdout"
            self._forget(self._output)
        elif data:
            self._received += data
            self._lines += data.count(b"\n")
            if len(self._received) > MAX_TEXT_BYTES:
                raise Misbehaved(f"flooded its stdout with over {MAX_TEXT_BYTES >> 20} MiB")

    def _read_log(self) -> None:
        data = _read(self._errors)
        if data == b"":
            self._forget(self._errors)
        self._keep_log(data or b"")
        if self._logged > MAX_LOG_BYTES:
            raise Misbehaved(f"flooded its stderr with over {MAX_LOG_BYTES >> 20} MiB")

    def _keep_log(self, data: bytes) -> None:
        self._log = (self._log + data)[-_LOG_KEPT_BYTES:]
        self._logged += len(data)

    def _read_status(self) -> None:
        """Without a status, the warden itself was killed."""
        self._status = int(self._lifeline.recv(_PIPE_BYTES) or -signal.SIGKILL)
        self._forget(self._lifeline)
        self._read_output()

    def _forget(self, stream: IO[bytes] | socket.socket) -> None:
        with suppress(KeyError):
            self._selector.unregister(stream)


def ending(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def excerpt(line: bytes | bytearray) -> str:
    """
    >>> print(excerpt(b"Loading weights..."), excerpt(b"x" * 1000)[-4:])
    'Loading weights...' xx…'
    """
    return repr(line[:120].decode(errors="replace") + ("…" if len(line) > 120 else ""))


def _read(pipe: IO[bytes]) -> bytes | None:
    """None if there is nothing yet, and empty at the end."""
    try:
        return os.read(pipe.fileno(), _PIPE_BYTES)
    except BlockingIOError:
        return None


def _quoting_hint(words: list[str]) -> str:
    """The command is split like a shell line, so a path with spaces needs quotes of its own."""
    for count in range(2, len(words) + 1):
        if os.path.isfile(path := " ".join(words[:count])):
            return f"; quote the path within the command, as in {shlex.quote(path)}"
    return ""


def _split(command: str) -> list[str]:
    if os.name != "posix":
        raise BadInput("needs a POSIX system", "--exec")
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise BadInput(f"cannot be split into words: {str(error).lower()}", "--exec") from None
    if not words:
        raise BadInput("is empty", "--exec")
    return words
