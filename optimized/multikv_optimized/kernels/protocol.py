"""What the store asks of a path. It has checked every shape, so a kernel checks none."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from multikv_contract import Pooling, Selection
from multikv_optimized.kernels.batch import Batch, Recipe
from multikv_optimized.kernels.geometry import Rows, States


class Move(NamedTuple):
    """`size` bytes of the pool, to be copied from one offset to another."""

    source: int
    target: int
    size: int


class Kernels(Protocol):
    """One path's kernels over one pool.

    Every tensor is contiguous, on the pool's device and float32, unless a method says otherwise.
    An operation fills `out`, which is never empty.
    """

    def __init__(self, memory: Tensor) -> None: ...

    def begin(self, batch: Batch) -> None:
        """Makes this the batch that the operations work on."""

    def array(self, recipe: Recipe) -> Tensor:
        """One of the batch's arrays, on the pool's device. A graph then depends on its shape."""

    def copy(self, moves: Sequence[Move]) -> None:
        """No move writes bytes that another reads or writes."""

    def write(self, cache: Rows, rows: Tensor) -> None:
        """`rows` may have the cache's dtype."""

    def pool(self, cache: Rows, rows: Tensor, pooling: Pooling, out: Tensor) -> None:
        """`rows` has the cache's dtype."""

    def select(self, cache: Rows, queries: Tensor, weights: Tensor, out: Selection) -> None:
        """Triton's also takes 16-bit `queries`."""

    def attend(
        self,
        queries: Tensor,
        readings: Sequence[tuple[Rows, Selection | None]],
        scale: float,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        """`queries` may have any floating dtype. Triton's also takes their 16 bits for `out`."""

    def taps(self, state: States, values: Tensor, out: Tensor) -> None:
        """`values` are already rounded. They and `out` are int64 for a state of integers."""

    def convolve(
        self,
        state: States,
        values: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        silu: bool,
        out: Tensor,
    ) -> None:
        """`values` are not yet rounded."""

    def delta(
        self,
        state: States,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        out: Tensor,
    ) -> None: ...
