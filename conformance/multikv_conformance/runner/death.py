"""Why a process that ran checks is gone, from the trail of its `Watch`."""

import re
import signal
from dataclasses import dataclass, replace
from pathlib import Path
from traceback import FrameSummary

from multikv_conformance.backends.protocol.connection import TIMEOUT_VARIABLE, chosen_seconds
from multikv_conformance.backends.protocol.process import ending
from multikv_conformance.machine import blame_machine, require_no_memory_kill, require_room
from multikv_conformance.runner import printed, watch
from multikv_conformance.runner.crash import RULE, place, stack_lines
from multikv_conformance.verdict.finding import Finding
from multikv_conformance.verdict.results import Result
from multikv_contract import BadInput

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_IN_TIME = f"A backend answers each call in time. {TIMEOUT_VARIABLE} sets the seconds that it has."


@dataclass(frozen=True)
class Death:
    """`key` is that of the last check begun. `how` follows "the backend" in a sentence."""

    key: str
    how: str
    rule: str = RULE
    log: tuple[str, ...] = ()

    def failure(self, blank: Result) -> Result:
        difference = f"in the check {blank.name}, the backend {self.how}"
        finding = Finding(blank.level, "error", difference, self.rule, log=self.log)
        return replace(blank, status="failed", finding=finding)


def death_of(folder: Path, process: int, status: int) -> Death | None:
    """None if it only wanted a debugger. Raises `BadInput` if it never came to a check."""
    if status == -signal.SIGKILL:
        require_no_memory_kill()
    require_room(folder)
    try:
        trail = (folder / f"{process}.stack").read_text(errors="replace")
        with (folder / f"{process}.printed").open("rb") as output:
            lines = printed.last_lines(output)
    except FileNotFoundError:
        raise BadInput(f"a worker {ending(status)} as it started", "--workers") from None
    if watch.WANTS_DEBUGGER in trail.splitlines():
        return None
    how, rule, frames = ending(status), RULE, _frames(trail)
    if re.search(r"^Timeout \(", trail, re.MULTILINE):
        how, rule = f"did not answer within {chosen_seconds() or watch.SECONDS:g} s", _IN_TIME
    if status == -signal.SIGABRT and lines:
        blame_machine(lines[-1], place(frames))
    if not (begun := re.match(r"check (.*)", trail)):
        said = f"; the last that it printed: {lines[-1].strip()}" if lines else ""
        raise BadInput(f"cannot be loaded: it {how}{place(frames)}{said}", "--backend")
    return Death(begun[1], how + place(frames), rule, (*stack_lines("stack", frames), *lines))


def _frames(trail: str) -> list[FrameSummary]:
    """Of the thread that crashed, or else the main one, which faulthandler lists last."""
    threads = [thread for thread in trail.split("\n\n") if _FRAME.search(thread)]
    crashed = [thread for thread in threads if "Current thread" in thread]
    frames: list[FrameSummary] = []
    for file, line, name in _FRAME.findall("".join((crashed or threads)[-1:])):
        if file != watch.__file__:
            frames.append(FrameSummary(file, int(line), name))
        elif name == "_call":
            break
    return frames[::-1]
