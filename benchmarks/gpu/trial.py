"""One piece of work, and the ways of doing it that a line of the benchmark compares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Path = Literal["cuda", "interpreter"]
Side = Literal["Ours, 16-bit", "Ours, float32", "vLLM", "torch"]
Run = Callable[[], Tensor]
Sides = dict[Side, Callable[[], Run]]
PRECISIONS: dict[Side, Literal["cache", "float32"]] = {
    "Ours, 16-bit": "cache",
    "Ours, float32": "float32",
}


@dataclass(frozen=True)
class Trial:
    """Each of `sides` prepares its inputs, and gives the call to time. Ours comes first.

    `expected` is what `read` makes of a side's second result, which for a recurrence depends on
    the state that the first saved. The floor follows from the bytes and multiply-adds needed.
    """

    expected: Tensor
    sides: Sides
    needed_bytes: int
    multiply_adds: int = 0
    read: Callable[[Tensor], Tensor] = lambda result: result


@dataclass(frozen=True)
class Case:
    """Ours should be no slower than its `rivals`. With any, it should also approach its floor."""

    kind: str
    model: str
    size: str
    build: Callable[[Path], Trial]
    rivals: tuple[Side, ...] = ()

    @property
    def work(self) -> str:
        return f"{self.kind}, {self.model}, {self.size}"
