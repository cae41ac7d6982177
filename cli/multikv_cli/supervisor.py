"""Running the command in a child, so that a backend which kills it leaves a report and no litter.

The child is forked before a backend or torch is loaded, and keeps the terminal.
"""

import mmap
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from multikv_cli.signals import CLEAN_UP_SECONDS, clear_progress_bar, handle, say_interrupted
from multikv_conformance import machine
from multikv_conformance.backends.protocol import warden
from multikv_conformance.backends.protocol.process import SCRATCH_VARIABLE, ending
from multikv_conformance.interrupts import DEBUGGING, Supervision, held_interrupts

Command = Callable[[Supervision], NoReturn]


def supervise(command: Command) -> NoReturn:
    """Exits as the command does. If it dies among its checks, it is run again to report them."""
    try:
        status = _Supervisor(command).run()
    except (OSError, machine.MachineError) as error:
        print(f"multikv: {error}", file=sys.stderr)
        status = 2
    sys.exit(status)


class _Supervisor:
    def __init__(self, command: Command) -> None:
        self._command, self._process = command, os.getpid()
        self._child = self._signal = 0
        handle(self._pass_on)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or the child's status would be lost
        self._folder = Path(tempfile.mkdtemp(prefix="multikv-")).absolute()
        self._outcome = mmap.mmap(-1, 2)  # whether the command came to its end, and its status
        os.environ[SCRATCH_VARIABLE] = str(self._folder)
        self._inherited = warden.own_children()  # such as a shell's `> >(tee log)`
        warden.adopt_orphans()

    def run(self) -> int:
        try:
            lost = self._attempt(None)
            if lost and (self._folder / f"{lost[0]}.stack").exists():
                lost = self._attempt(lost)
                self._outcome[1] = max(self._outcome[1], 1)
        finally:
            if os.getpid() == self._process:
                shutil.rmtree(self._folder, ignore_errors=True)
        if self._signal:
            say_interrupted()
            return 128 + self._signal
        if lost is None:
            return self._outcome[1]
        if lost[1] == -signal.SIGKILL:
            machine.require_no_memory_kill()
        print(f"multikv: the backend's process {ending(lost[1])}", file=sys.stderr)
        return 1

    def _attempt(self, lost: tuple[int, int] | None) -> tuple[int, int] | None:
        """The child's id and status, if it died."""
        with held_interrupts():
            if self._signal:
                return None
            child = self._child = os.fork()
        if not child:
            self._be_child(Supervision(self._folder, lost))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        self._child = 0
        warden.end_children(self._inherited)
        if self._signal or self._outcome[0]:
            return None
        clear_progress_bar()
        return child, status

    def _be_child(self, supervision: Supervision) -> NoReturn:
        """A signal ends it at once, even in C code, for the supervisor cleans up."""
        handle(signal.SIG_DFL)
        signal.signal(signal.SIGUSR2, self._orphaned)
        warden.signal_when_orphaned(signal.SIGUSR2)
        child, status = os.getpid(), 1
        try:
            self._command(supervision)
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else 1
            raise
        finally:
            if os.getpid() == child:
                self._outcome[:] = bytes([1, status % 256])
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(CLEAN_UP_SECONDS)  # a backend's threads may never end

    def _pass_on(self, number: int, _frame: object) -> None:
        if os.getpid() != self._process:
            os._exit(128 + number)
        if number == signal.SIGINT and self._child and (self._folder / DEBUGGING).exists():
            return
        self._signal = self._signal or number
        self._send(number)
        signal.signal(signal.SIGALRM, lambda *_: self._send(signal.SIGKILL))
        signal.alarm(CLEAN_UP_SECONDS)

    def _send(self, number: int) -> None:
        if self._child:
            with suppress(ProcessLookupError):
                os.kill(self._child, number)

    def _orphaned(self, *_: object) -> None:
        warden.adopt_orphans()
        warden.end_children()
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(1)
