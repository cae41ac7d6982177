"""A line of the benchmark: ours and a peer, run in turn and compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter

Work = Callable[[], object]

_SECONDS, _ROUNDS, _PATIENCE = 1.0, 3, 3.0
"""Rounds go on for `_SECONDS`, and are at least `_ROUNDS` unless that takes over `_PATIENCE`."""


class Skipped(Exception):
    """A group of lines cannot run here."""


class Disagreement(Exception):
    """Ours and the peer gave different results, so their times mean nothing."""


@dataclass(frozen=True)
class Target:
    """Ours over the peer is at most `bound`; or, with `faster`, the peer over ours is at least."""

    bound: float
    faster: bool = False

    def __str__(self) -> str:
        return f"≥ {self.bound:g}× faster" if self.faster else f"≤ {self.bound:g}"

    def met_by(self, ratio: float) -> bool:
        return 1 / ratio >= self.bound if self.faster else ratio <= self.bound


@dataclass(frozen=True)
class Line:
    """`ratios` holds ours over the peer, for each round."""

    work: str
    ours: str
    peer: str
    ratios: Sequence[float]
    target: Target | None

    @property
    def ratio(self) -> float:
        return median(self.ratios)

    @property
    def missed(self) -> bool:
        return self.target is not None and not self.target.met_by(self.ratio)

    def shown(self, ratio: float) -> float:
        return 1 / ratio if self._faster else ratio

    def written(self, ratio: float) -> str:
        return f"{1 / ratio:.1f}×" if self._faster else f"{ratio:.2f}"

    @property
    def _faster(self) -> bool:
        return self.target is not None and self.target.faster

    def cells(self) -> list[str]:
        ratio, ratios = self.written(self.ratio), sorted(self.ratios, key=self.shown)
        if len(ratios) > 1:
            low, high = ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4]
            ratio += f" ({self.written(low)} to {self.written(high)})"
        if self.target is None:
            return [self.work, self.ours, self.peer, ratio, "", ""]
        verdict = "missed" if self.missed else "met"
        return [self.work, self.ours, self.peer, ratio, str(self.target), verdict]


@dataclass(frozen=True)
class Peer:
    name: str
    run: Work
    target: Target | None


def duration(seconds: float) -> str:
    for unit, size in ("s", 1.0), ("ms", 1e-3), ("µs", 1e-6):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"


def wall_time(work: Work) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def rounds_of(
    sides: Sequence[Work], clock: Callable[[Work], float] = wall_time, least: int = 1
) -> list[list[float]]:
    """Runs the sides in turn, and gives each round's times. There are at least `least` rounds."""
    rounds: list[list[float]] = []
    start = perf_counter()
    while len(rounds) < least or perf_counter() - start < (
        _PATIENCE if len(rounds) < _ROUNDS else _SECONDS
    ):
        rounds.append([clock(side) for side in sides])
    return rounds


def race(
    work: str,
    ours: Work,
    *peers: Peer,
    clock: Callable[[Work], float] = wall_time,
    calls: int = 1,
    least: int = 1,
) -> list[Line]:
    """One line for each peer. Every side has run once already, when the results were compared.

    `calls` is how many times a side does the work in one run.
    """
    rounds = rounds_of([ours, *(peer.run for peer in peers)], clock, least)
    mine, *theirs = zip(*rounds, strict=True)
    return [
        Line(
            work,
            duration(median(mine) / calls),
            f"{peer.name}: {duration(median(times) / calls)}",
            [one / other for one, other in zip(mine, times, strict=True)],
            peer.target,
        )
        for peer, times in zip(peers, theirs, strict=True)
    ]


def require_equal(work: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        raise Disagreement(f"{work}: the results differ")
