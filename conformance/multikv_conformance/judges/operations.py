"""What every run of operations on random numbers shares: a store, its arguments and a step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from multikv_conformance.judges.allocate import Stepped
from multikv_conformance.judges.arguments import Arguments
from multikv_conformance.judges.dirty import DirtyStore
from multikv_conformance.judges.whereabouts import Whereabouts, located
from multikv_conformance.traits import EPSILON
from multikv_conformance.verdict.finding import Finding, Mismatch, mismatch
from multikv_contract import (
    Case,
    Convolves,
    Dtype,
    Level,
    PagedCache,
    PagedSlot,
    RecurrentSlot,
    Selection,
    StateCache,
    StateTensor,
)

MOST_READING = 64  # tokens of a step. A longer one only writes, for the reference is slow.
TOLERANCE = 1e-3
_ROUNDINGS = 4  # of the scaled query, a dequantized row, the softmax's weights and the result
_RULE = f"Arithmetic is float32, within {TOLERANCE}, on numbers rounded to the cache's dtype."
_NARROW_RULE = (
    "Operands and results may be {}, and logits and sums are float32. That allows"
    f" {_ROUNDINGS} × its epsilon × (1 + |result|)."
)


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


def tolerance(working: Dtype, unit: Any, result: Any) -> Any:
    """Of numbers, or of tensors."""
    return TOLERANCE * unit + _ROUNDINGS * EPSILON[working] * (unit + abs(result))


def compare(
    level: Level,
    name: str,
    when: str,
    result: Result,
    given: Result,
    where: Whereabouts,
    working: Dtype,
) -> None:
    """`result` is the reference's, and `given` that of a store which may round to `working`."""
    field, expected, got = f"{result.what} at {when}", result.numbers, given.numbers.cpu()
    forms = [(list(numbers.shape), numbers.dtype) for numbers in (expected, got)]
    if forms[0] != forms[1]:
        raise mismatch(level, name, f"{field}, form", forms[0], forms[1], _RULE)
    is_right, unit = got == expected, torch.as_tensor(result.unit).expand(expected.shape)
    allowed = tolerance(working, unit, expected) * (unit > 0)
    if expected.is_floating_point():
        is_right = (got.double() - expected.double()).abs() <= allowed
    for place in map(tuple, (~is_right).nonzero()[:1].tolist()):
        lines = where.of_token(name, place[0]) if result.by_token else where.of_step(name)
        if result.inputs:
            lines.insert(0, f"[:, {place[1]}] was given {result.inputs[place[1]]}")
        rule = _RULE if working == "float32" else _NARROW_RULE.format(working)
        if working != "float32" or unit[place] != 1:
            rule += f" Here that is {allowed[place]:.3g}."
        numbers = expected[place].item(), got[place].item()
        failure = mismatch(level, name, f"{field}, {list(place)}", *numbers, rule)
        raise located(failure, lines)


class Operations(ABC):
    """Two of one kind run the same operations, each on its own store. One of those is `tested`."""

    def __init__(
        self, case: Case, dirty: DirtyStore, tested: DirtyStore, arguments: Arguments
    ) -> None:
        self._case, self._dirty, self._store, self._draw = case, dirty, dirty.store, arguments
        self._tested, self._steps = tested, 0

    def results(self, stepped: Stepped) -> Iterator[tuple[str, Dtype, Result]]:
        """Runs a step. Before each result stand its subject, and the dtype it may be rounded to."""
        self._dirty.begin(stepped)
        self._steps += 1
        self._draw.awkward = self._steps % 2 == 0
        self._spans = list(zip(stepped.step.starts, stepped.step.ends, strict=True))
        self._tokens = sum(end - start for start, end in self._spans)
        for cache in self._case.topology.caches:
            place = self._dirty.index.resolve(cache.name)
            if isinstance(cache, StateCache):
                for number, tensor in enumerate(cache.tensors):
                    own = self._state(cache, place.recurrent, number)
                    yield from self._working(cache.name, tensor, own)
            else:
                yield from self._working(cache.name, cache, self._paged(cache, place.paged))
            if not self._draw.are_unchanged():
                difference = f"an operation at {stepped.subject} changed one of its arguments"
                raise Mismatch(Finding("store", cache.name, difference, "A store only reads them."))
        if self._tokens <= MOST_READING:
            yield from self._working("pooled keys", None, self._pooled_keys())

    def _working(
        self, name: str, kept: PagedCache | StateTensor | None, results: Results
    ) -> Iterator[tuple[str, Dtype, Result]]:
        self._draw.working = self._tested.traits.working_dtype(kept)
        return ((name, self._draw.working, result) for result in results)

    def _history(
        self, cache: StateCache, slot: RecurrentSlot, number: int, values: Tensor
    ) -> Result:
        """`taps`, or `convolve` with each of its options in turn."""
        tensor, turn, draw = cache.tensors[number], self._steps + cache.layer, self._draw
        if not self._tested.convolves(tensor, turn):
            return Result("taps", self._store.taps(slot, number, values))
        weight = draw.normal(values.shape[1], tensor.shape[-1] + 1)
        bias, silu = draw.normal(len(weight)) if turn % 3 else None, turn % 5 % 2 == 0
        got = cast(Convolves, self._store).convolve(slot, number, values, weight, bias, silu)
        return Result("convolve" + ", with a bias" * (bias is not None) + ", with SiLU" * silu, got)

    @abstractmethod
    def _paged(self, cache: PagedCache, slot: PagedSlot) -> Results: ...

    @abstractmethod
    def _state(self, cache: StateCache, slot: RecurrentSlot, number: int) -> Results: ...

    @abstractmethod
    def _pooled_keys(self) -> Results: ...

    def _new_rows(self, run: int = 1) -> list[int]:
        """The rows of `run` tokens that the step completes, each by its number in its request."""
        return [row for start, end in self._spans for row in range(start // run, end // run)]


def selected(selection: Selection, how: str = "") -> Results:
    yield Result(f"selected rows{how}", selection.rows)
    yield Result(f"selected counts{how}", selection.counts)
