"""Calling a backend's code in this process: with its output kept, a time limit, and a debugger.

A crash or a hang ends the process. It leaves a trail, two files from which `death.py` tells why.
"""

import faulthandler
import os
import pdb
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import IO, Any, NoReturn, TypeVar

from multikv_conformance.backends import loading
from multikv_conformance.backends.protocol.connection import chosen_seconds
from multikv_conformance.interrupts import DEBUGGING
from multikv_conformance.machine import MachineError
from multikv_conformance.runner import printed
from multikv_conformance.runner.crash import crash_finding, is_own
from multikv_conformance.verdict.results import Result

T = TypeVar("T")
SECONDS = 300.0
WANTS_DEBUGGER = "wants a debugger"
_TICK_SECONDS, _MOST_SECONDS = 0.1, 1e6
_calling: list["Watch"] = []


def key_of(result: Result) -> str:
    return ascii(f"{result.order} {result.case}")


def keep_printed() -> None:
    """Whatever the running check prints from now on is left out of its failure."""
    for watch in _calling:
        watch.kept = printed.last_lines(watch.output)


class Watch:
    """`seconds` limit each call of a backend, if the process is `mortal`: another one outlives it.

    `before_debugger` clears the terminal. A process that has none gives None, and ends instead.
    """

    def __init__(
        self,
        folder: Path | None,
        *,
        mortal: bool,
        timed: bool,
        before_debugger: Callable[[], None] | None,
    ) -> None:
        self._seconds = min(chosen_seconds() or SECONDS, _MOST_SECONDS) if mortal and timed else 0
        self._folder, self._before_debugger = folder, before_debugger
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._thread, self._process = threading.get_ident(), os.getpid()
        self._during: ExitStack | None = None
        self._lasting = ExitStack()
        self._stack, self.output = self._trail("stack"), self._trail("printed")
        self.kept: tuple[str, ...] | None = None
        if mortal:
            faulthandler.enable(self._stack)
            self._lasting.callback(faulthandler.disable)
            self._trace_exits()
        self._notice_debuggers()
        threading.Thread(target=self._tick, daemon=True).start()

    def call(self, function: Callable[[], T]) -> T:
        """For loading and closing. If it raises, what it printed goes to stderr."""
        try:
            return self._call(function)
        except Exception:
            for line in printed.last_lines(self.output):
                print(line, file=sys.stderr)
            raise

    def result(self, blank: Result, run: Callable[[], Result]) -> Result:
        """The result of a check, whatever it raises. A failure gets what it printed."""
        self._stack.truncate(0)
        self._stack.write(f"check {key_of(blank)}\n".encode())
        try:
            result = self._call(run)
        except BaseException as error:
            try:
                result = replace(blank, status="failed", finding=crash_finding(blank.level, error))
            except MachineError as fault:
                raise MachineError(str(fault), blank.case) from None
        if result.finding is None:
            return result
        lines = printed.last_lines(self.output) if self.kept is None else self.kept
        return replace(result, finding=replace(result.finding, log=result.finding.log + lines))

    def close(self) -> None:
        self._closed.set()
        self._lasting.close()

    def _call(self, function: Callable[[], T]) -> T:
        self.output.truncate(0)
        self.kept, self._after_debugger = None, ExitStack()
        with self._after_debugger:
            with self._lock:
                self._during = printed.redirect(self.output)
                self._where: object = None
                self._restart_timer()
            _calling.append(self)
            try:
                return function()
            finally:
                _calling.remove(self)
                self._release()

    def _release(self) -> None:
        with self._lock:
            if self._during is not None:
                self._during.close()
                self._during = self._where = None
                if self._seconds:
                    faulthandler.cancel_dump_traceback_later()

    def _trail(self, kind: str) -> IO[bytes]:
        if self._folder is None:
            return self._lasting.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
        path = self._folder / f"{self._process}.{kind}"
        return self._lasting.enter_context(path.open("a+b", buffering=0))

    def _restart_timer(self) -> None:
        """faulthandler's thread needs no lock of the interpreter's, so it stops C code too."""
        if self._seconds:
            limit = self._seconds + _TICK_SECONDS
            faulthandler.dump_traceback_later(limit, exit=True, file=self._stack)

    def _tick(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            with self._lock, suppress(OSError):
                if self._during is not None:
                    where = _whereabouts(sys._current_frames()[self._thread])
                    if where is None or where != self._where:
                        self._where = where
                        self._restart_timer()
                    del where  # a frame would keep a check's pool alive after the check
                    printed.trim(self.output)

    def _trace_exits(self) -> None:
        def exit_with_stack(status: int) -> NoReturn:
            if os.getpid() == self._process:
                faulthandler.dump_traceback(self._stack)
            plain(status)

        plain = os._exit
        self._replace(os, "_exit", exit_with_stack)

    def _notice_debuggers(self) -> None:
        """`breakpoint()`, `pdb.set_trace()` and pdb's descendants all stop in `interaction`."""

        def stop(*arguments: Any) -> None:
            if self._during is not None:
                self._give_way()
            plain(*arguments)

        plain = pdb.Pdb.interaction
        self._replace(pdb.Pdb, "interaction", stop)

    def _give_way(self) -> None:
        """The rest of this check has the terminal, Ctrl-C, and all the time that it likes."""
        if self._before_debugger is None:
            self._stack.write(f"{WANTS_DEBUGGER}\n".encode())
            os._exit(1)
        self._release()
        self._before_debugger()
        self.kept = printed.last_lines(self.output)
        for line in self.kept:
            print(line)
        if self._folder and threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGINT, signal.default_int_handler)
            (self._folder / DEBUGGING).touch()
            self._after_debugger.callback(signal.signal, signal.SIGINT, handler)
            self._after_debugger.callback((self._folder / DEBUGGING).unlink)

    def _replace(self, owner: object, name: str, value: object) -> None:
        self._lasting.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def _whereabouts(innermost: FrameType) -> object:
    """What stays the same for as long as one call of a backend lasts. None in our own imports.

    That is its outermost frame; or, if it has none in Python, the instruction that called it.
    """
    frames = [innermost]
    while (caller := frames[-1].f_back) and caller.f_code is not Watch._call.__code__:
        frames.append(caller)
    is_loading = any(frame.f_code.co_filename == loading.__file__ for frame in frames)
    for frame in reversed(frames):
        if is_own(frame.f_code.co_filename):
            return frame
        if frame.f_code.co_name == "_find_and_load" and not is_loading:
            return None
    return innermost, innermost.f_lasti
