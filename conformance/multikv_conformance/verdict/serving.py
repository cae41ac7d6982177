"""Which calls a backend's store served, and which the reference."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from multikv_conformance.verdict.finding import Notes
from multikv_conformance.verdict.ratios import percent
from multikv_conformance.verdict.words import known_first
from multikv_contract import Level

_MOST_REASONS = 8


class Service(NamedTuple):
    """`words` name the backend's kernel, or why it refused. Empty if it lacks the operation."""

    operation: str
    own: bool
    words: str = ""

    @property
    def server(self) -> str:
        return self.words or "the backend" if self.own else "the reference"


def note_calls(notes: Notes, level: Level, calls: Counter[Service]) -> None:
    for (operation, own, words), count in calls.items():
        (notes.served if own else notes.left)[f"{level} {operation} {words}"] += count


def shares(notes: Notes) -> Iterator[str]:
    """Nothing for a backend that served every call and names no kernel.

    >>> notes = Notes()
    >>> calls = [Service("write", True, "scatter (fp8, ring), slots"), Service("write", False)]
    >>> calls.append(Service("pool", False))
    >>> note_calls(notes, "store", Counter(calls))
    >>> print(*shares(notes), sep="\\n")
    its share of the calls at store: pool 0% of 1, write 50% of 2
    its kernels: scatter, slots
    """
    own, every = _totals(notes.served, 0, 1), _totals(notes.served + notes.left, 0, 1)
    named = (re.sub(r" \(.*?\)", "", words) for (words,) in _totals(notes.served, 2))
    kernels = sorted({name for words in named for name in words.split(", ") if name})
    for level in ("store", "forward") if notes.left or kernels else ():
        counts = [(key[1], own[key], every[key]) for key in sorted(every) if key[0] == level]
        if parts := [f"{name} {percent(its / all)} of {all:,}" for name, its, all in counts]:
            yield f"its share of the calls at {level}: {', '.join(parts)}"
    if kernels:
        yield f"its kernels: {', '.join(kernels)}"


def refusals(notes: Notes) -> list[str]:
    """Gaps. An operation that a store lacks altogether is none. No known failure is left out."""
    lines = [
        f"the reference served {count:,} call{'s' * (count > 1)} of {operation}: {reason}"
        for (operation, reason), count in _totals(notes.left, 1, 2).most_common()
        if reason
    ]
    return known_first(lines, _MOST_REASONS)


def _totals(counts: Counter[str], *places: int) -> Counter[tuple[str, ...]]:
    """By some of a key's level, operation and words."""
    totals: Counter[tuple[str, ...]] = Counter()
    for key, count in counts.items():
        totals[tuple(key.split(" ", 2)[place] for place in places)] += count
    return totals
