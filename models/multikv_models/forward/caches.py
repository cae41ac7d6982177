"""What a token mixer sees of one step: its tokens, and every cache by name."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import silu

from multikv_contract import (
    Convolves,
    Index,
    PagedSlot,
    Pooled,
    Pooling,
    RecurrentSlot,
    Selection,
    Step,
    Store,
)

Module = Any  # a module of transformers: its attributes have no useful static type


@dataclass(frozen=True)
class StepRuns:
    """Where a step's runs start. No request had more than `longest` tokens before it."""

    step: Step
    device: torch.device

    @property
    def longest(self) -> int:
        return max(self.step.starts)

    def __call__(self, ratio: int, *, from_start: bool = False) -> Tensor:
        """The first position of each run that this step completes, or of every completed run."""
        runs = [
            run
            for start, end in zip(self.step.starts, self.step.ends, strict=True)
            for run in range(0 if from_start else start // ratio, end // ratio)
        ]
        return torch.tensor(runs, dtype=torch.int64, device=self.device) * ratio


@dataclass(frozen=True)
class GraphRuns:
    """The same in a CUDA graph, where a chunk has an entry for each run that it could complete.

    positions [chunks, tokens of each].
    """

    positions: Tensor
    longest: int

    def __call__(self, ratio: int, *, from_start: bool = False) -> Tensor:
        starts, tokens = self.positions[:, :1], self.positions.shape[1]
        if from_start:
            starts, tokens = torch.zeros_like(starts), self.longest
        later = torch.arange(0, tokens, ratio, device=starts.device)
        return (starts - starts % ratio + later).flatten()


class Caches:
    """Tensors are [tokens, ...], on the device of the model."""

    def __init__(
        self,
        tokens: Tensor,
        runs: StepRuns | GraphRuns,
        index: Index,
        store: Store,
        names: Collection[str],
    ) -> None:
        self.store, self._index, self._names = store, index, names
        self.tokens, self.run_positions, self.positions = tokens, runs, runs(1)

    def paged(self, name: str) -> PagedSlot:
        return self._index.resolve(name).paged

    def state(self, name: str) -> RecurrentSlot:
        return self._index.resolve(name).recurrent

    def convolve(self, name: str, tensor: int, conv: Module, values: Tensor) -> Tensor:
        """A causal depthwise convolution and SiLU, whose history is a tensor of a state."""
        (channels, _, taps), [dilation] = conv.weight.shape, conv.dilation
        weight = conv.weight.new_zeros(channels, (taps - 1) * dilation + 1)
        weight[:, ::dilation] = conv.weight[:, 0]
        if hasattr(self.store, "convolve"):
            fused = cast(Convolves, self.store)
            return fused.convolve(self.state(name), tensor, values, weight, None, True)
        return silu((self.store.taps(self.state(name), tensor, values) * weight).sum(dim=-1))

    def indexer_keys(
        self,
        indexer: str,
        raw: Tensor,
        pooling: Pooling,
        finish: Callable[[Tensor, Tensor], Tensor],
    ) -> PagedSlot | Pooled:
        """Keeps the step's raw indexer rows, and gives the pooled keys to select from.

        With a ring, raw rows pass through it and pooled rows are kept. Without one, every raw row
        is kept and pooled again. `finish` turns pooled rows and their positions into keys.
        """
        kept, ratio = self.paged(f"{indexer}.k_cache"), pooling.ratio
        if f"{indexer}.tail_cache" in self._names:
            pooled = self.pool(self.paged(f"{indexer}.tail_cache"), raw, pooling)
            self.store.write(kept, finish(pooled, self.run_positions(ratio)))
            return kept
        pooled = self.pool(kept, raw, replace(pooling, again=self.run_positions.longest))
        return Pooled(finish(pooled, self.run_positions(ratio, from_start=True)), ratio)

    def pool(self, slot: PagedSlot, raw: Tensor, pooling: Pooling) -> Tensor:
        """Pools the completed runs, then keeps the raw rows."""
        pooled = self.store.pool(slot, raw, pooling)
        self.store.write(slot, raw)
        return pooled

    def tokens_of_runs(self, runs: Selection, ratio: int) -> Selection:
        """The tokens of the selected runs, then those of the run that is not yet complete."""
        tail = (self.positions + 1) // ratio
        starts = torch.cat([runs.rows, runs.rows[:, :1]], dim=1).long()
        starts.scatter_(1, runs.counts.long()[:, None], tail[:, None])
        rows = (starts[..., None] * ratio + torch.arange(ratio, device=tail.device)).flatten(1)
        counts = runs.counts * ratio + (self.positions + 1) % ratio
        unused = torch.arange(rows.shape[1], device=tail.device) >= counts[:, None]
        return Selection(rows.masked_fill(unused, 0).int(), counts.int())


def unit_length(vectors: Tensor) -> Tensor:
    """The delta rule's normalization of queries and keys."""
    return vectors * (vectors.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()


def through_streams(
    connection: Module, norm: Module, block: Callable[[Tensor], Tensor], streams: Tensor
) -> Tensor:
    """One sublayer between the hyper-connections of GLM and DeepSeek: [tokens, streams, width]."""
    spread, mix, merged = (part[0] for part in connection(streams[None].contiguous()))
    result: Tensor = spread[..., None] * block(norm(merged))[:, None] + mix.mT @ streams
    return result
