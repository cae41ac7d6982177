"""Where a CPU decode's time goes, found by timing it again with one part after another left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

from benchmarks.timing import Work, rounds_of

HEADINGS = ("Work", "Scores", "Values", "The rest", "Memory")


@dataclass(frozen=True)
class Profile:
    """`shares` are of our time."""

    work: str
    shares: Sequence[float]

    def cells(self) -> list[str]:
        return [self.work, *(f"{round(100 * share)}%" for share in self.shares)]


@cache
def _idle() -> int:
    from multikv_optimized.kernels.cpu.native import routine

    return routine(lambda _: None, "idle", 0)


def _without(work: Work, *routines: str) -> Work:
    from multikv_optimized.kernels.cpu import launch

    idle = dict.fromkeys(routines, lambda *_: _idle())

    def run() -> None:
        with patch.dict(vars(launch), idle):
            work()

    run()
    return run


def profile(work: str, ours: Work, resident: Work) -> Profile:
    """`resident` is the same work on so few blocks that they stay in the processor's cache."""
    lighter = _without(resident), _without(resident, "mixer"), _without(resident, "mixer", "scorer")
    rounds = rounds_of([ours, *lighter], least=3)
    whole, computing, scoring, rest = map(min, zip(*rounds, strict=True))
    parts = scoring - rest, computing - scoring, rest, whole - computing
    return Profile(work, [part / whole for part in parts])
