"""What becomes of an exception that a backend raises, and which frames are the backend's own."""

import re
import sysconfig
from bdb import BdbQuit
from collections.abc import Sequence
from functools import cache
from itertools import dropwhile
from traceback import FrameSummary, StackSummary, extract_tb

from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_conformance.machine import MachineError, blame_machine
from multikv_conformance.verdict.finding import Finding, Mismatch
from multikv_contract import Level, MultikvError

RULE = "A backend answers valid input, or says that it is unsupported."
_CALLERS = re.compile(
    r"^<|[/\\](multikv_(conformance|contract|models|reference|cli)"
    r"|(site|dist)-packages[/\\](torch|transformers|click))[/\\]"
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_OTHER_FRAMES, _MOST_LINES, _MOST_CAUSES = 4, 40, 3


def crash_finding(level: Level, error: BaseException) -> Finding:
    """Raises what is no fault of the backend: see `require_backends_fault`."""
    require_backends_fault(error)
    if isinstance(error, ProtocolError):
        return Finding(level, error.subject, error.difference, error.rule, error.log)
    frames = extract_tb(error.__traceback__)
    if isinstance(error, MultikvError):
        first, *rest = str(error).splitlines() or [""]
        log = _traceback(error) if own_frames(frames) else ()
        return Finding(level, "error", f"{error.code}: {first}", RULE, tuple(rest), log=log)
    words = f"{type(error).__name__}: {str(error) or frames[-1].line}"
    notes, checker = tuple(getattr(error, "__notes__", ())), "progress" * (level == "allocate")
    return Finding(level, "error", words, RULE, notes, checker, log=_traceback(error))


def require_backends_fault(error: BaseException) -> None:
    """Raises `KeyboardInterrupt` if the user has quit, and `MachineError` for the machine."""
    if isinstance(error, KeyboardInterrupt | MachineError):
        raise error
    if isinstance(error, BdbQuit):
        raise KeyboardInterrupt
    if isinstance(error, ProtocolError):
        last_words = error.log[-1:] if "killed by signal" in error.difference else ()
        blame_machine(": ".join([error.difference, *last_words]))
    else:
        blame_machine(f"{type(error).__name__}: {error}", place(extract_tb(error.__traceback__)))


@cache
def is_own(file: str) -> bool:
    """Whether a file can be a backend's: it is not the suite, nor what the suite calls through."""
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return not is_standard and not _CALLERS.search(file)


def own_frames(frames: Sequence[FrameSummary]) -> list[FrameSummary]:
    """From where the suite calls the backend, inwards."""
    return list(dropwhile(lambda frame: not is_own(frame.filename), frames))


def place(frames: Sequence[FrameSummary]) -> str:
    """The backend's innermost line, as the end of a sentence."""
    own = [frame for frame in frames if is_own(frame.filename)]
    return f", in {own[-1].name}, {own[-1].filename}:{own[-1].lineno}" if own else ""


def stack_lines(heading: str, frames: Sequence[FrameSummary]) -> list[str]:
    """The backend's frames with their source; or the last few, if it has none in Python."""
    shown = StackSummary.from_list(own_frames(frames) or frames[-_OTHER_FRAMES:])
    lines, half = "".join(shown.format()).splitlines(), _MOST_LINES // 2
    if len(lines) > _MOST_LINES:
        lines[half:-half] = [f"  ({len(lines) - _MOST_LINES} more lines)"]
    return [f"{heading}, most recent call last:", *lines] if lines else []


def _traceback(error: BaseException) -> tuple[str, ...]:
    lines = stack_lines("traceback", extract_tb(error.__traceback__))
    for _ in range(_MOST_CAUSES):
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if cause is None or isinstance(cause, Mismatch):  # shrinking runs in a failure's handler
            break
        heading = f"after {type(cause).__name__}: {cause!s:.200}"
        lines += stack_lines(heading, own_frames(extract_tb(cause.__traceback__)))
        error = cause
    return tuple(lines)
