"""What becomes of an exception that a backend raises."""

import traceback

from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_conformance.verdict.finding import Finding
from multikv_contract import Level, MultikvError

_FRAMES = 4


def crash_finding(level: Level, error: BaseException) -> Finding:
    if isinstance(error, ProtocolError):
        return Finding(level, error.subject, error.difference, error.rule, error.log)
    rule = "A backend answers valid input, or says that it is unsupported."
    if isinstance(error, MultikvError):
        first, *rest = str(error).splitlines() or [""]
        return Finding(level, "error", f"{error.code}: {first}", rule, tuple(rest))
    frames = traceback.extract_tb(error.__traceback__)[: -_FRAMES - 1 : -1]
    places = [f"called by {frame.name}, {frame.filename}:{frame.lineno}" for frame in frames]
    places[0] = places[0].replace("called by", "raised in", 1)
    words = f"{type(error).__name__}: {str(error) or frames[0].line}"
    return Finding(
        level,
        "error",
        words,
        rule,
        (*places, *getattr(error, "__notes__", ())),
        "progress" * (level == "allocate"),
    )
