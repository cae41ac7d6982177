"""Stores that stand before another, and pass each call on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from multikv_contract import Reading, Step

# Each operation, and the places of its arguments that run over the step's tokens or new rows.
OPERATIONS = {
    "write": (1,),
    "pool": (1,),
    "select": (1, 2),
    "attend": (0,),
    "taps": (2,),
    "convolve": (2,),
    "delta": (2, 3, 4, 5, 6),
}


class Relay(ABC):
    """A `Store` whose operations take their arguments by position. It `Convolves` if it `fuses`."""

    fuses = False

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        if operation not in OPERATIONS or (operation == "convolve" and not self.fuses):
            raise AttributeError(operation)
        return partial(self.call, operation)

    @abstractmethod
    def call(self, operation: str, *arguments: Any) -> Any: ...


class Padded(Relay):
    """Pads every other step with tokens of NaN, and takes them off the results again."""

    def __init__(self, inner: Relay) -> None:
        self._inner, self.fuses, self._steps, self._padding = inner, inner.fuses, 0, 0

    def begin(self, step: Step) -> None:
        self._steps += 1
        self._padding = self._steps % 2 * (1 + self._steps % 3)
        self._inner.begin(replace(step, padding=self._padding))

    def call(self, operation: str, *arguments: Any) -> Any:
        if not self._padding:
            return self._inner.call(operation, *arguments)
        given = list(arguments)
        for place in OPERATIONS[operation]:
            given[place] = self._longer(given[place])
        if operation == "attend":
            given[1] = [with_tensors(reading, self._longer) for reading in given[1]]
        result = self._inner.call(operation, *given)
        if operation == "pool":
            return result
        return with_tensors(result, lambda numbers: numbers[: -self._padding])

    def _longer(self, numbers: Tensor) -> Tensor:
        shape, fill = (self._padding, *numbers.shape[1:]), torch.nan
        return torch.cat(
            [numbers, numbers.new_full(shape, fill if numbers.is_floating_point() else 0)]
        )


def with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """An argument or a result, with each of its tensors changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list):
        return [with_tensors(each, change) for each in value]
    if isinstance(value, Reading):
        return replace(value, selection=with_tensors(value.selection, change))
    if is_dataclass(value) and not isinstance(value, type):
        own = {field.name: getattr(value, field.name) for field in fields(value)}
        changed = {name: change(each) for name, each in own.items() if isinstance(each, Tensor)}
        return replace(value, **changed) if changed else value
    return value


def slot_of(operation: str, arguments: Sequence[Any]) -> object:
    """What a call works on: a slot, or keys that no cache keeps."""
    return arguments[1][0].slot if operation == "attend" else arguments[0]
