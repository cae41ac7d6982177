"""A step of the suite, in the tensors that vLLM's model runner gives its kernels."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from multikv_conformance.backends.vllm.kernels.pages import Pages
from multikv_conformance.memory import new_pool
from multikv_contract import PagedCache, StateCache, Step

_NAN = 0xFF


class Run(NamedTuple):
    """Consecutive tokens of one request, by their numbers in the step.

    `source` is the block with the state before them, or 0 at position 0. `slots` are the blocks
    that receive the state after each of them, or 0.
    """

    tokens: range
    source: int
    slots: tuple[int, ...]


class Batch:
    """`idle` requests pad a batch as in a CUDA graph: they have no tokens, and null blocks."""

    def __init__(self, step: Step) -> None:
        self.step, self.padding = step, step.padding
        self.starts, self.ends = list(map(int, step.starts)), list(map(int, step.ends))
        self.lengths = [end - start for start, end in zip(self.starts, self.ends, strict=True)]
        self.tokens = sum(self.lengths)
        # Two or more, so that a kernel which writes their null block races with itself.
        self.idle = self.padding and self.padding + 1

    def query_start_loc(self, idle: int = 0) -> Tensor:
        return offsets(self.lengths, idle)

    def seq_lens(self, idle: int = 0) -> Tensor:
        return int32([*self.ends, *[0] * idle])

    def positions(self) -> Tensor:
        return torch.cat([torch.arange(*span) for span in zip(self.starts, self.ends, strict=True)])

    def block_table(self, pages: Pages[Any], idle: int = 0, columns: int = 0) -> Tensor:
        """At least `columns` wide."""
        table = torch.as_tensor(self.step.tables[pages.number]).int()
        return pad(table, (0, max(0, columns - table.shape[1]), 0, idle)).clone()

    def slot_mapping(self, pages: Pages[PagedCache]) -> Tensor:
        """For each token and the padding; -1 where nothing is written."""
        slots = torch.as_tensor(self.step.slots[pages.number])[: self.tokens].long()
        return pad(slots.where(slots >= pages.group.block_tokens, -1), (0, self.padding), value=-1)

    def runs(self, pages: Pages[StateCache]) -> list[Run]:
        """One for each chunk."""
        slots, table = self.step.slots[pages.number].tolist(), self.step.tables[pages.number]
        ends, runs = list(accumulate(self.lengths)), []
        for chunk, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            source = int(table[chunk, 0]) if self.starts[chunk] else 0
            runs.append(Run(range(start, end), source, tuple(slots[start:end])))
        return runs


def rounds(runs: Iterable[Run]) -> list[list[Run]]:
    """Runs cut after each saved state, for a kernel that saves only the last. One round a launch.

    >>> rounds([Run(range(3), 7, (0, 8, 9))])
    [[Run(tokens=range(0, 2), source=7, slots=(0, 8))], [Run(tokens=range(2, 3), source=8, ...
    """
    found: list[list[Run]] = []
    for tokens, source, slots in runs:
        ends = [place + 1 for place, slot in enumerate(slots) if slot]
        for nth, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            found += [[]] if nth == len(found) else []
            before = slots[start - 1] if start else source
            found[nth].append(Run(tokens[start:end], before, slots[start:end]))
    return found


def state_indices(runs: Sequence[Run], idle: int, stride: int) -> Tensor:
    """The block that each run ends in, as the first column of a table `stride` wide."""
    blocks = [*(run.slots[-1] for run in runs), *[0] * idle]
    return int32([[block, *[0] * (stride - 1)] for block in blocks])[:, 0]


def tokens_of(runs: Iterable[Run]) -> list[int]:
    return [token for run in runs for token in run.tokens]


def offsets(lengths: Sequence[int], idle: int = 0) -> Tensor:
    return int32([0, *accumulate([*lengths, *[0] * idle])])


def int32(numbers: Any) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32)


def unwritten(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """In place of `torch.empty`: what a kernel does not write must not look right."""
    return torch.full(shape, torch.nan, dtype=dtype)


def sliced(numbers: Tensor, dtype: torch.dtype, gap: int, idle: int = 0) -> Tensor:
    """A copy with `gap` NaN after each token's numbers, as in a slice of a fused projection.

    It ends in `idle` tokens of NaN.
    """
    count, width = len(numbers), numbers.shape[1:].numel()
    size = (count + idle) * (width + gap) * dtype.itemsize
    own = new_pool(size, _NAN, "cpu").view(dtype).view(count + idle, width + gap)[:, :width]
    own.copy_(torch.cat([numbers.reshape(count, width).float(), unwritten(idle, width)]))
    return own.view(count + idle, *numbers.shape[1:])
