"""The store: it finds a slot's pages, checks every shape, and hands the work to a path's kernels.

Kernels read and write through raw addresses, so nothing reaches them unchecked.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod

import torch
from torch import Tensor

from multikv_contract import (
    BadInput,
    Container,
    Index,
    PagedSlot,
    Plan,
    Pooled,
    Pooling,
    Reading,
    RecurrentSlot,
    Selection,
    StateCache,
    Step,
    Topology,
    UnknownCache,
    Unsupported,
)
from multikv_optimized.copies import Copier
from multikv_optimized.kernels import geometry, parts, staged
from multikv_optimized.kernels.batch import Batch, Recipe, closing_tokens, loose_count, pooled_runs
from multikv_optimized.kernels.geometry import LONGEST, Rows, States
from multikv_optimized.kernels.protocol import Kernels
from multikv_optimized.overlap import check_overlap, pool_blocks


class PoolStore:
    """The contract's `Store` and `Convolves`, over the planned pages of `memory`.

    If it `rounds`, `select` and `attend` work in the dtype that the precision `cache` allows.
    """

    def __init__(
        self,
        topology: Topology,
        plan: Plan,
        index: Index,
        memory: Tensor,
        kernels: type[Kernels],
        rounds: bool = False,
    ) -> None:
        if memory.dtype != torch.uint8 or memory.ndim != 1 or not memory.is_contiguous():
            raise BadInput("must be a contiguous vector of uint8", "memory")
        check_overlap(plan)
        caches, blocks = {cache.name: cache for cache in topology.caches}, pool_blocks(plan)
        paged: list[Rows] = []
        recurrent: list[list[States]] = []
        for entry in sorted(index.entries, key=lambda entry: entry.slot.value):
            cache, page = caches[entry.name], plan.pages[entry.name]
            group, num_blocks = plan.groups[entry.group.value], blocks[entry.group.value]
            end = page.offset + (num_blocks - 1) * page.stride + page.bytes
            if end > len(memory):
                cause = f"has {len(memory)} bytes, and the last page of {cache.name} ends at {end}"
                raise BadInput(cause, "memory")
            where = geometry.addressing(entry.group, group, num_blocks)
            if isinstance(cache, StateCache):
                recurrent.append(geometry.state_tensors(cache, page, where, memory))
            else:
                paged.append(geometry.paged_rows(cache, page, where, memory))
        self._paged = Container(PagedSlot, paged)
        self._recurrent = Container(RecurrentSlot, recurrent)
        self._index = index
        self._memory, self._device = memory, memory.device
        self._copier = Copier(plan)
        self._kernels, self._rounds = kernels(memory), rounds
        self._begun: Batch | None = None

    def begin(self, step: Step) -> None:
        if self._begun and self._begun.room:
            raise BadInput("must not call begin", "run")
        batch = Batch(step, self._index)
        for wave in list(self._copier.waves(step.copies)):
            self._kernels.copy(wave)
        self._index.attach(step)
        self._kernels.begin(batch)
        self._begun = batch

    @contextmanager
    def _lent(self, kernels: Kernels, batch: Batch) -> Iterator[None]:
        """Operations go to a graph's own kernels, which have begun `batch`."""
        own, self._kernels, self._begun = (self._kernels, self._begun), kernels, batch
        try:
            yield
        finally:
            self._kernels, self._begun = own

    def write(self, slot: PagedSlot, rows: Tensor) -> None:
        cache = self._paged[slot].usable()
        dtype = torch.float32 if rows.dtype == torch.float32 else cache.dtype
        rows = self._new_rows(cache, rows, dtype)
        if len(rows) and cache.parts:
            staged.write(self._kernels, cache, rows)
        elif len(rows):
            self._kernels.write(cache, rows)

    def pool(self, slot: PagedSlot, rows: Tensor, pooling: Pooling) -> Tensor:
        cache = self._paged[slot].usable()
        rows = self._new_rows(cache, rows, cache.dtype)
        ratio, bias, channels = pooling.ratio, pooling.bias, cache.width
        if not 1 <= ratio <= LONGEST or pooling.again < 0:
            raise BadInput(f"needs a ratio from 1 to {LONGEST}, and again of 0 or more", "pooling")
        if pooling.overlap and bias is None:
            raise BadInput("is needed for an overlap", "bias")
        if bias is not None:
            bias = self._given("bias", bias, (ratio, None))
            channels, odd = divmod(bias.shape[1], 2 if pooling.overlap else 1)
            if 2 * bias.shape[1] > cache.width:
                raise BadInput(f"is more than half as wide as a row of {cache.name}", "bias")
            if odd:
                raise BadInput("must have an even width for an overlap", "bias")
        pooling = Pooling(ratio, bias, pooling.overlap, min(pooling.again, LONGEST))
        runs = self._count((pooled_runs, cache.retention.tokens_per_row, ratio, pooling.again))
        out = self._empty(runs, channels)
        if out.numel():
            if cache.parts:
                rows = parts.rounded(cache.parts, rows.view(-1, cache.head_width)).view_as(rows)
                cache = staged.for_pooling(self._kernels, cache, pooling)
            self._kernels.pool(cache, rows, pooling, out)
        return out

    def select(
        self, keys: PagedSlot | Pooled, queries: Tensor, weights: Tensor, k: int
    ) -> Selection:
        cache = self._loose(keys) if isinstance(keys, Pooled) else self._readable(keys)
        working = self._narrow([cache]) or torch.float32
        queries = self._given("queries", queries, (self._batch.tokens, None, None), working)
        tokens, heads, dim = queries.shape
        weights = self._given("weights", weights, (tokens, heads))
        if not heads or not 0 < dim <= cache.width:
            raise BadInput(f"need a head, and a width from 1 to {cache.width}", "queries")
        if k < 1:
            raise BadInput("must be at least 1", "k")
        out = Selection(
            self._empty(tokens, k, dtype=torch.int32), self._empty(tokens, dtype=torch.int32)
        )
        if tokens:
            if cache.parts or (cache.scattered and dim > cache.head_width):
                cache = staged.visible(self._kernels, cache)
            self._kernels.select(cache, queries, weights, out)
        return out

    def attend(
        self,
        queries: Tensor,
        readings: Sequence[Reading],
        scale: float,
        sinks: Tensor | None = None,
        value_dim: int | None = None,
    ) -> Tensor:
        caches = [self._readable(reading.slot) for reading in readings]
        narrow, shape = self._narrow(caches), (self._batch.tokens, None, None)
        queries = self._given("queries", queries, shape, narrow or queries.dtype)
        tokens, heads, key_dim = queries.shape
        dims = {cache.value_dim or value_dim or key_dim for cache in caches}
        if len(dims) != 1:
            raise BadInput(f"must have values of one width, not {sorted(dims)}", "readings")
        for cache in caches:
            if key_dim != cache.key_dim or heads % cache.heads:
                wanted = f"[tokens, a multiple of {cache.heads}, {cache.key_dim}]"
                cause = f"must be {wanted} for {cache.name}, not {list(queries.shape)}"
                raise BadInput(cause, "queries")
            if cache.value_dim is None and value_dim is not None and not 0 < value_dim <= key_dim:
                raise BadInput(f"must be from 1 to {key_dim} for {cache.name}", "value_dim")
        if sinks is not None:
            sinks = self._given("sinks", sinks, (heads,))
        selections = [self._selection(reading.selection) for reading in readings]
        out = self._empty(tokens, heads, dims.pop(), dtype=narrow or torch.float32)
        if out.numel():
            caches = [staged.visible(self._kernels, c) if c.parts else c for c in caches]
            read = list(zip(caches, selections, strict=True))
            self._kernels.attend(queries, read, float(scale), sinks, out)
        return out

    def taps(self, slot: RecurrentSlot, tensor: int, values: Tensor) -> Tensor:
        state = self._state(slot, tensor)
        dtype = torch.float32 if state.dtype.is_floating_point else torch.int64
        shape = self._batch.tokens, _channels(state)
        values = self._given("values", values, shape, state.dtype).to(dtype)
        out = self._empty(*shape, state.shape[-1] + 1, dtype=dtype)
        if out.numel():
            self._kernels.taps(state, values, out)
        return out

    def convolve(
        self,
        slot: RecurrentSlot,
        tensor: int,
        values: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        silu: bool = False,
    ) -> Tensor:
        state = self._state(slot, tensor)
        channels = _channels(state)
        if not state.dtype.is_floating_point:
            raise Unsupported(f"{state.name}: a convolution needs a floating dtype")
        values = self._given("values", values, (self._batch.tokens, channels))
        weight = self._given("weight", weight, (channels, state.shape[-1] + 1))
        if bias is not None:
            bias = self._given("bias", bias, (channels,))
        out = self._empty(*values.shape)
        if out.numel():
            self._kernels.convolve(state, values, weight, bias, bool(silu), out)
        return out

    def delta(
        self,
        slot: RecurrentSlot,
        tensor: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decay: Tensor,
        beta: Tensor,
    ) -> Tensor:
        state = self._state(slot, tensor)
        if len(state.shape) != 3:
            raise BadInput(f"{state.name} is not [heads, key_dim, value_dim]", "tensor")
        if not state.dtype.is_floating_point:
            raise Unsupported(f"{state.name}: the delta rule needs a floating dtype")
        tokens, (heads, key_dim, value_dim) = self._batch.tokens, state.shape
        decays = 1 if log_decay.shape[-1:] == (1,) else key_dim
        inputs = (
            self._given("queries", queries, (tokens, heads, key_dim)),
            self._given("keys", keys, (tokens, heads, key_dim)),
            self._given("values", values, (tokens, heads, value_dim)),
            self._given("log_decay", log_decay, (tokens, heads, decays)),
            self._given("beta", beta, (tokens, heads)),
        )
        out = self._empty(tokens, heads, value_dim)
        if tokens:
            self._kernels.delta(state, *inputs, out)
        return out

    @property
    def _batch(self) -> Batch:
        if self._begun is None:
            raise BadInput("none has begun", "step")
        return self._begun

    def _readable(self, slot: PagedSlot) -> Rows:
        cache = self._paged[slot].usable()
        if cache.retention.keep == "ring":
            raise Unsupported(f"{cache.name}: only pool reads a ring")
        return cache

    def _narrow(self, caches: Sequence[Rows]) -> torch.dtype | None:
        """The 16-bit dtype to which a call may round, if all its caches allow the same."""
        if not self._rounds:
            return None
        allowed = {
            torch.bfloat16 if one.parts or one.dtype.itemsize == 1 else one.dtype for one in caches
        }
        return allowed.pop() if allowed in ({torch.bfloat16}, {torch.float16}) else None

    def _loose(self, keys: Pooled) -> Rows:
        if not 1 <= keys.tokens_per_row <= LONGEST:
            raise BadInput(f"must be from 1 to {LONGEST}", "keys.tokens_per_row")
        count = self._batch[loose_count, keys.tokens_per_row]
        rows = self._given("keys.rows", keys.rows, (count, None))
        return geometry.loose_rows(rows, keys.tokens_per_row)

    def _state(self, slot: RecurrentSlot, tensor: int) -> States:
        tensors = self._recurrent[slot]
        if not 0 <= tensor < len(tensors):
            raise UnknownCache(f"{slot!r} has no tensor {tensor}: there are {len(tensors)}")
        return tensors[tensor]

    def _new_rows(self, cache: Rows, rows: Tensor, dtype: torch.dtype) -> Tensor:
        count = self._count((closing_tokens, cache.retention.tokens_per_row))
        return self._given("rows", rows, (count, cache.width), dtype)

    def _count(self, recipe: Recipe) -> int:
        """Through the kernels, since a graph depends on it even where it launches nothing."""
        count = len(self._batch[recipe])
        self._kernels.array(recipe)
        return count

    def _selection(self, selection: Selection | None) -> Selection | None:
        if selection is None:
            return None
        tokens = self._batch.tokens
        return Selection(
            self._given("selection.rows", selection.rows, (tokens, None), torch.int32),
            self._given("selection.counts", selection.counts, (tokens,), torch.int32),
        )

    def _given(
        self,
        field: str,
        tensor: Tensor,
        shape: tuple[int | None, ...],
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """An argument as kernels take it. None in `shape` stands for any size."""
        found = tensor.shape
        if found != shape and (
            len(found) != len(shape)
            or any(want not in (None, got) for want, got in zip(shape, found, strict=True))
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise BadInput(f"must be [{wanted}], not {list(found)}", field)
        return tensor.to(self._device, dtype).contiguous()

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)


def _channels(state: States) -> int:
    if not state.shape:
        raise BadInput(f"{state.name} is one number, so it has no history", "tensor")
    return prod(state.shape[:-1])
