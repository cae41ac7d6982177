"""A line of the benchmark: each side of a case is checked, and then they are timed together."""

import traceback
from dataclasses import dataclass, field
from typing import get_args

import torch

from benchmarks.gpu import clock
from benchmarks.gpu.trial import PRECISIONS, Case, Path, Run, Side
from benchmarks.scene import require_close
from benchmarks.timing import Disagreement, Skipped, duration

SIDES: tuple[Side, ...] = get_args(Side)
HEADINGS = ("Work", *SIDES, "Floor", "Targets")
_SHARE_OF_FLOOR = 0.8


@dataclass
class Line:
    """`seconds` has the sides that agree with the expected result: None if they were not timed."""

    case: Case
    seconds: dict[Side, float | None] = field(default_factory=dict)
    floors: dict[str, float] = field(default_factory=dict)
    skipped: dict[Side, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    @property
    def _ours(self) -> float | None:
        """In the narrowest precision that the work has, as the peers are 16-bit."""
        first = next((side for side in PRECISIONS if self._has(side)), None)
        return self.seconds.get(first) if first else None

    def _has(self, side: Side) -> bool:
        return side in self.seconds or any(words.startswith(side) for words in self.failures)

    @property
    def targets(self) -> dict[str, bool]:
        """Those that were measured, and whether each is met."""
        if not (ours := self._ours) or not self.case.rivals:
            return {}
        times = {side: self.seconds.get(side) for side in self.case.rivals}
        met: dict[str, bool] = {side: ours <= time for side, time in times.items() if time}
        if self.floors["copy"] == max(self.floors.values()):
            met["floor"] = self.floors["copy"] >= _SHARE_OF_FLOOR * ours
        return met

    def cells(self) -> list[str]:
        floor = ""
        if ours := self._ours:
            least, bound = max((time, bound) for bound, time in self.floors.items())
            floor = f"{bound}: {duration(least)} ({least / ours:.0%})"
        words = (f"{name} {'met' if met else 'missed'}" for name, met in self.targets.items())
        verdict = ", ".join([*words, *["FAILED"] * bool(self.failures)])
        return [self.case.work, *map(self._cell, SIDES), floor, verdict]

    def _cell(self, side: Side) -> str:
        if side not in self.seconds:
            return "skipped" if side in self.skipped else "FAILED" * self._has(side)
        if (time := self.seconds[side]) is None:
            return "agrees"
        ours = None if side in PRECISIONS else self._ours
        return duration(time) + (f" ({ours / time:.2f})" if ours else "")


def measure(case: Case, path: Path, *, timed: bool) -> Line:
    """A side that raises or disagrees fails the line, and the others are still measured."""
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")
    trial, line, runs = case.build(path), Line(case), dict[Side, Run]()
    for side, prepare in trial.sides.items():
        try:
            run = prepare()
            if path == "cuda":
                run = clock.captured(run)
            else:
                run()
            tolerance = 1e-4 if side == "Ours, float32" else 2e-2
            require_close(side, trial.read(run()), trial.expected, tolerance)
            runs[side] = run
        except Skipped as reason:
            line.skipped[side] = str(reason)
        except Exception as error:
            line.failures.append(words_of(error, side))
    line.seconds = dict.fromkeys(runs)
    if timed:
        line.seconds.update(zip(runs, clock.seconds([*runs.values()]), strict=True))
        line.floors = clock.floors(trial.needed_bytes, trial.multiply_adds)
    return line


def words_of(error: Exception, subject: str) -> str:
    """An error in a line. Its traceback goes to the log."""
    if isinstance(error, Disagreement):
        return str(error)
    traceback.print_exception(error)
    return f"{subject}: {type(error).__name__}: {' '.join(str(error).split()):.200}"
