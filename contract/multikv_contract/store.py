"""The store level: six operations over one planned pool of bytes.

Shapes use these words. `tokens`: the step's tokens, chunk after chunk. `width`: the numbers in a
row, which are `dim` for a latent and `heads * (key_dim + value_dim)` for a kv cache.

Row j of a cache stands for the tokens from `j * tokens_per_row`, and exists once the last of them
does. It is *visible* to the token at position p when that last token is at most p and, in a
window, above `p - span`, or, in a chunk, at least `p // span * span`. The cache's own `keep` and
`span` decide this, never its group's.

In a page, rows stand in order, and in a row the heads, each `row_bytes` apart if that is set; in a
`head_major` page it is the other way round. A state's tensors are row-major unless `transposed`.
Arithmetic is float32, unless the backend declares a precision. What a store keeps it first rounds
to the cache's dtype, as torch does.

A head's row with `parts` holds each part's numbers in its dtype, followed by that part's scales.
With `scales_last` it holds only the numbers, and the rest of its `row_bytes`, which begins with the
scales, stands after all the page's rows, in the same order. A group of numbers x is kept as
x / scale, where scale is max(|x|, 1e-4) over the dtype's largest number. A `power_of_two` scale is
that rounded up to one. An `exponent` is the same, kept not as a float32 but as the byte 127 + log2.

An argument may be a strided view, and is not changed. It is float32, except that `rows` may have
their cache's dtype, the queries of `attend` 16 bits, and the values of `taps` int64.

In a step with `padding`, each argument and result that runs over the step's tokens or new rows ends
in that many more entries. They may be NaN, select no row, and change no block but block 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from multikv_contract.allocate import Step
from multikv_contract.places import PagedSlot, RecurrentSlot

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Pooling:
    """How a run of `ratio` rows becomes one row.

    Without `bias`, it is their mean. With `bias` [ratio, n], a row begins with n values and n
    gates, and each channel is the sum of its values weighted by the softmax, over the run, of
    gate + bias. With `overlap` too, the result has n / 2 channels: the softmax spans the first
    half of the channels of the run before, if there is one, and the second half of this run's.

    The runs pooled are those that end in the step or in the `again` rows before it.
    """

    ratio: int
    bias: "Tensor | None" = None
    overlap: bool = False
    again: int = 0


@dataclass(frozen=True, eq=False)
class Pooled:
    """Keys that no cache keeps: one row for every completed run of each chunk's request."""

    rows: "Tensor"
    tokens_per_row: int


@dataclass(frozen=True, eq=False)
class Selection:
    """Token t reads `rows[t, :counts[t]]`, which are visible and ascend; the rest are 0. int32."""

    rows: "Tensor"
    counts: "Tensor"


@dataclass(frozen=True, eq=False)
class Reading:
    """A cache to attend to: its visible rows, or a selection among them."""

    slot: PagedSlot
    selection: Selection | None = None


class Store(Protocol):
    """The store level of a backend.

    Each operation works on the step last begun, and raises `WrongIndexType` for a wrong kind of
    slot. No result depends on bytes that the request did not write, even if they are NaN.

    In the suite, the reference serves on the same memory each method that a store lacks, and each
    call that raises `Unsupported` before it has changed anything.
    """

    def begin(self, step: Step) -> None:
        """Makes the step's copies, and attaches the step to the index."""

    def write(self, slot: PagedSlot, rows: "Tensor") -> None:
        """Keeps the rows that the step completes, [new rows, width], each at its last token's slot.

        A row whose slot is 0 is dropped.
        """

    def pool(self, slot: PagedSlot, rows: "Tensor", pooling: Pooling) -> "Tensor":
        """Pools runs of rows, chunk after chunk: [runs, channels].

        Earlier rows come from the cache, and the step's own from `rows`, rounded as `write` would.
        Call it before `write`, which in a ring replaces the earlier rows.
        """

    def select(
        self, keys: PagedSlot | Pooled, queries: "Tensor", weights: "Tensor", k: int
    ) -> Selection:
        """Picks each token's k best visible rows, k being 1 or more; the lower row wins a tie.

        queries [tokens, heads, n], weights [tokens, heads]. A key is the first n numbers of a row,
        and its score is the sum over heads of weight * max(query . key, 0).
        """

    def attend(
        self,
        queries: "Tensor",
        readings: Sequence[Reading],
        scale: float,
        sinks: "Tensor | None" = None,
        value_dim: int | None = None,
    ) -> "Tensor":
        """One softmax over the rows of one reading or more: [tokens, query heads, value_dim].

        queries [tokens, query heads, key_dim]. Consecutive query heads share a head of the cache.
        A latent's row is its key, and its first `value_dim` numbers (all, by default) are its
        value. `sinks` [query heads] are logits that have no value. Attention to nothing is zero.
        Only `pool` reads a ring: here and in `select` it is `Unsupported`.
        """

    def taps(self, slot: RecurrentSlot, tensor: int, values: "Tensor") -> "Tensor":
        """Each token's value after its history, oldest first: [tokens, channels, history + 1].

        values [tokens, channels]. The state's tensor number `tensor` is [channels..., history], and
        counts as zero at position 0. After a token with a slot, the newest `history` values are
        saved in that block. The step's own values are rounded to the tensor's dtype as well. The
        result is float32, or int64 for a tensor of integers.
        """

    def delta(
        self,
        slot: RecurrentSlot,
        tensor: int,
        queries: "Tensor",
        keys: "Tensor",
        values: "Tensor",
        log_decay: "Tensor",
        beta: "Tensor",
    ) -> "Tensor":
        """The gated delta rule: [tokens, heads, value_dim].

        queries, keys [tokens, heads, key_dim]; values [tokens, heads, value_dim]; beta [tokens,
        heads]; log_decay [tokens, heads, key_dim or 1]. The state's tensor S is [heads, key_dim,
        value_dim], and counts as zero at position 0. For each token and head:

            S = S * exp(log_decay)[:, None]
            S = S + outer(key, beta * (value - key @ S))
            result = query @ S

        After a token with a slot, S is saved in that block; the chunk goes on with S unrounded.
        """


class Convolves(Protocol):
    """A store that fuses a convolution with its `taps`. A model calls that instead, if it can."""

    def convolve(
        self,
        slot: RecurrentSlot,
        tensor: int,
        values: "Tensor",
        weight: "Tensor",
        bias: "Tensor | None" = None,
        silu: bool = False,
    ) -> "Tensor":
        """A causal depthwise convolution, on a tensor of floats: [tokens, channels].

        weight [channels, history + 1], bias [channels]. The state changes as in `taps`, and

            result = (taps(slot, tensor, values) * weight).sum(-1) + bias, then SiLU if `silu`
        """
