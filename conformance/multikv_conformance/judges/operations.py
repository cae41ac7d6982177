"""What every run of operations on random numbers shares: a store, its arguments and a step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from multikv_conformance.judges.allocate import Stepped
from multikv_conformance.judges.arguments import Arguments
from multikv_conformance.judges.dirty import DirtyStore
from multikv_conformance.verdict.finding import Finding, Mismatch
from multikv_contract import Case, PagedCache, PagedSlot, RecurrentSlot, Selection, StateCache

MOST_READING = 64  # tokens of a step. A longer one only writes, for the reference is slow.


class Result(NamedTuple):
    """What an operation returned.

    unit: the size of its numbers, by which the tolerance is multiplied; 0 if they are exact.
    inputs: what each place along its second axis was given, in words.
    by_token: whether its first axis is the step's tokens.
    """

    what: str
    numbers: Tensor
    unit: Tensor | float = 1.0
    inputs: tuple[str, ...] = ()
    by_token: bool = True


Results = Iterator[Result]


class Operations(ABC):
    """Two of one kind run the same operations, each on its own store."""

    def __init__(self, case: Case, dirty: DirtyStore, arguments: Arguments) -> None:
        self._case, self._dirty, self._store, self._draw = case, dirty, dirty.store, arguments
        self._steps = 0

    def results(self, stepped: Stepped) -> Iterator[tuple[str, Result]]:
        """Runs a step, and names the subject of each result."""
        self._dirty.begin(stepped)
        self._steps += 1
        self._draw.awkward = self._steps % 2 == 0
        self._spans = list(zip(stepped.step.starts, stepped.step.ends, strict=True))
        self._tokens = sum(end - start for start, end in self._spans)
        for cache in self._case.topology.caches:
            place = self._dirty.index.resolve(cache.name)
            if isinstance(cache, StateCache):
                own = self._state(cache, place.recurrent)
            else:
                own = self._paged(cache, place.paged)
            yield from ((cache.name, result) for result in own)
            if not self._draw.are_unchanged():
                difference = f"an operation at {stepped.subject} changed one of its arguments"
                raise Mismatch(Finding("store", cache.name, difference, "A store only reads them."))
        if self._tokens <= MOST_READING:
            yield from (("pooled keys", result) for result in self._pooled_keys())

    @abstractmethod
    def _paged(self, cache: PagedCache, slot: PagedSlot) -> Results: ...

    @abstractmethod
    def _state(self, cache: StateCache, slot: RecurrentSlot) -> Results: ...

    @abstractmethod
    def _pooled_keys(self) -> Results: ...

    def _new_rows(self, run: int = 1) -> list[int]:
        """The rows of `run` tokens that the step completes, each by its number in its request."""
        return [row for start, end in self._spans for row in range(start // run, end // run)]


def selected(selection: Selection, how: str = "") -> Results:
    yield Result(f"selected rows{how}", selection.rows)
    yield Result(f"selected counts{how}", selection.counts)
