"""Where a CPU decode's time goes, found by timing it again with one part after another left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

from benchmarks.timing import Line, Peer, Work, rounds_of

HEADINGS = ("Work", "Scores", "Values", "The rest", "Memory", "Floor", "Floor's ratios")


@dataclass(frozen=True)
class Profile:
    """`shares` and `floor_share` are of our time. `lines` are those of the same work."""

    lines: Sequence[Line]
    shares: Sequence[float]
    floor: str
    floor_share: float

    def cells(self) -> list[str]:
        ratios = (f"{self.floor_share * line.ratio:.2f}" for line in self.lines)
        floor = f"{self.floor}: {self.floor_share:.0%}"
        shares = (f"{round(100 * share)}%" for share in self.shares)
        return [self.lines[0].work, *shares, floor, ", ".join(ratios)]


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


def profile(
    lines: Sequence[Line], ours: Work, resident: Work, read: Peer, arithmetic: float
) -> Profile:
    """`resident` is the same work on so few blocks that they stay in the processor's cache."""
    lighter = _without(resident), _without(resident, "mixer"), _without(resident, "mixer", "scorer")
    rounds = rounds_of([ours, *lighter, read.run], least=3)
    whole, computing, scoring, rest, reading = map(min, zip(*rounds, strict=True))
    parts = scoring - rest, computing - scoring, rest, whole - computing
    seconds, floor = max((reading, read.name), (arithmetic, "arithmetic"))
    return Profile(lines, [part / whole for part in parts], floor, seconds / whole)
