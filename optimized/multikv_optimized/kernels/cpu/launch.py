"""The numba path: it gives each kernel its arguments, its scratch memory and its threads."""

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from multikv_contract import BadInput, Pooling, Selection
from multikv_optimized.kernels import batch as recipes
from multikv_optimized.kernels.batch import Batch, Recipe
from multikv_optimized.kernels.cpu import attend, history, rows, select, states
from multikv_optimized.kernels.cpu.codec import HALF_GAINS, converter
from multikv_optimized.kernels.cpu.native import workers_for
from multikv_optimized.kernels.cpu.products import (
    BANDS,
    ROW_UNIT,
    TILE_ROWS,
    Band,
    Form,
    dealer,
    mixer,
    scorer,
)
from multikv_optimized.kernels.cpu.recurrence import GROUP, STRIP, advancer, preparer
from multikv_optimized.kernels.cpu.vectors import LANES, PAIRS, QUAD
from multikv_optimized.kernels.geometry import Retention, Rows, States
from multikv_optimized.kernels.protocol import Move
from multikv_optimized.sizes import ceil_div

_TILE_BYTES = (192 if LANES == 16 else 96) << 10
"""A tile of rows and the next must fit the second-level cache, which is smaller without AVX-512."""
_TILE_QUERIES = 64
"""In a prefill, about this many queries of one head share each tile of rows."""
_HUGE_PAGES_FROM = 32 << 20
"""A result this large gets pages of its own from malloc, so every one of them is new."""


def _address(batch: Batch, recipe: Recipe) -> int:
    array = batch[recipe]
    if isinstance(array, Tensor):
        raise BadInput(f"are on {array.device}, and the numba path needs the CPU", "slots")
    return int(array.ctypes.data)


def _rows_seen(batch: Batch, retention: Retention) -> int:
    visible = batch[recipes.visible_rows, retention]
    return int((visible[:, 1] - visible[:, 0]).sum())


def _ask_for_huge_pages(out: Tensor) -> None:
    """Faults on small pages cost far more than filling them. This is a hint, and may be refused."""
    if out.nbytes >= _HUGE_PAGES_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -out.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(out.data_ptr() + skipped), out.nbytes - skipped
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def _tile_rows(cache: Rows) -> int:
    row_bytes = cache.heads * min(cache.row_stride, cache.head_stride)
    fitting = _TILE_BYTES // row_bytes // ROW_UNIT * ROW_UNIT
    return max(ROW_UNIT, min(fitting, TILE_ROWS))


def _band(queries: int) -> Band:
    """The widest that needs no more padding than the narrowest."""
    return next(band for band in BANDS if ceil_div(queries, QUAD) % band.quads == 0)


def _unpacks(cache: Rows, queries: int, band: Band, *dims: int) -> bool:
    """Whether to decode rows once into scratch, and not again for every band of queries."""
    bands = 8 if cache.dtype in (torch.float32, torch.bfloat16) else 1
    return any(dim % LANES for dim in dims) or queries > bands * band.queries


def _intake(
    cache: Rows, queries: int, band: Band, pairable: bool, *dims: int
) -> tuple[bool, torch.dtype, Form]:
    """Whether attention unpacks rows, and the dtype and form in which its products take them."""
    if LANES == 8:  # few registers: the products can spare one instruction for a vector, no more
        if cache.dtype == torch.bfloat16 and not any(dim % (2 * LANES) for dim in dims):
            return False, cache.dtype, "dealt"
        if cache.dtype in HALF_GAINS or cache.dtype == torch.float32:
            dtype = torch.float16 if cache.dtype in HALF_GAINS else torch.float32
            return dtype != cache.dtype or any(dim % LANES for dim in dims), dtype, "plain"
    if _unpacks(cache, queries, band, *dims):
        return True, torch.float32, "plain"
    return False, cache.dtype, "paired" if pairable and cache.dtype == torch.bfloat16 else "plain"


class NumbaKernels:
    """The `Kernels` of a CPU."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._room = torch.empty(0, dtype=torch.uint8, device="cpu")

    def begin(self, batch: Batch) -> None:
        self._batch = batch

    def array(self, recipe: Recipe) -> Tensor:
        return torch.from_numpy(self._batch[recipe])

    def copy(self, moves: Sequence[Move]) -> None:
        table = np.array(moves, dtype=np.int64).reshape(-1, 3)
        workers = workers_for(int(table[:, 2].sum()))
        rows.copy(workers, self._memory.data_ptr(), table.ctypes.data, len(table))

    def write(self, cache: Rows, new_rows: Tensor) -> None:
        where, tokens_per_row = cache.paged_by, cache.retention.tokens_per_row
        pieces = cache.heads if cache.scattered else 1
        rows.write(
            workers_for(new_rows.nbytes),
            *(cache.data.data_ptr(), where.block_tokens, tokens_per_row),
            *(cache.block_stride, cache.row_stride),
            *(pieces, cache.head_stride, cache.width // pieces),
            *(new_rows.data_ptr(), new_rows.shape[0], new_rows.itemsize),
            converter(new_rows.dtype, cache.dtype),
            self._at(recipes.closing_tokens, tokens_per_row),
            self._at(recipes.slot_mapping, where, where.block_tokens),
        )

    def pool(self, cache: Rows, new_rows: Tensor, pooling: Pooling, out: Tensor) -> None:
        ratio, bias = pooling.ratio, pooling.bias
        runs, channels = out.shape
        workers = workers_for(4 * runs * ratio * cache.width)
        _ask_for_huge_pages(out)
        rows.pool(
            workers,
            *self._pages(cache),
            new_rows.data_ptr(),
            self._at(recipes.pooled_runs, cache.retention.tokens_per_row, ratio, pooling.again),
            *(runs, ratio),
            *((0, 0) if bias is None else (bias.data_ptr(), bias.shape[1])),
            *(channels, out.data_ptr()),
            *self._scratch(workers, rows.pool_scratch_bytes(cache.width)),
        )

    def select(self, cache: Rows, queries: Tensor, weights: Tensor, out: Selection) -> None:
        tokens, heads, dim = queries.shape
        workers = workers_for(self._batch[_rows_seen, cache.retention] * heads * dim)
        unpacks = _unpacks(cache, heads, BANDS[-1], dim)
        longest = self._batch.longest_request // cache.retention.tokens_per_row
        select.select(
            workers,
            *self._pages(cache),
            *(queries.data_ptr(), weights.data_ptr(), tokens, heads, dim),
            self._at(recipes.token_places),
            self._at(recipes.visible_rows, cache.retention),
            *(unpacks, scorer(torch.float32 if unpacks else cache.dtype, BANDS[-1], "plain")),
            *(out.rows.shape[1], out.rows.data_ptr(), out.counts.data_ptr()),
            *self._scratch(workers, select.scratch_bytes(heads, dim, longest)),
        )

    def attend(
        self,
        queries: Tensor,
        readings: Sequence[tuple[Rows, Selection | None]],
        scale: float,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        tokens, heads, key_dim = queries.shape
        value_dim = out.shape[2]
        seen = sum(
            self._batch[_rows_seen, cache.retention] if chosen is None else chosen.rows.numel()
            for cache, chosen in readings
        )
        workers = workers_for(seen * heads * (key_dim + value_dim))
        # Splitting every token's rows evenly among the workers balances a ragged decode.
        splits = workers if tokens <= 16 * workers or self._batch.longest_chunk == 1 else 1
        parts = splits * len(readings)
        sums = out if parts == 1 else out.new_empty((parts, tokens, heads, value_dim))
        norms = out.new_empty((parts, tokens, heads, 2))
        pairable = PAIRS and queries.dtype == torch.bfloat16 and key_dim % (2 * LANES) == 0
        for number, (cache, chosen) in enumerate(readings):
            group = heads // cache.heads
            tile_tokens = 1
            selected = 0, 0, -1
            if chosen is None:
                tile_tokens = max(min(_TILE_QUERIES // group, self._batch.longest_chunk), 1)
            else:
                selected = chosen.rows.data_ptr(), chosen.counts.data_ptr(), chosen.rows.shape[1]
            sharing = tile_tokens * group
            band = _band(sharing)
            unpacks, dtype, form = _intake(cache, sharing, band, pairable, key_dim, value_dim)
            paired = form == "paired"
            gain = HALF_GAINS[cache.dtype] if unpacks and dtype == torch.float16 else 1.0
            asked = queries if paired else queries.float()
            skipped = 4 * number * splits * tokens * heads
            room = attend.scratch_bytes(cache.heads, sharing, band.queries, key_dim, value_dim)
            attend.attend(
                workers,
                *self._pages(cache, dtype if unpacks else torch.float32),
                *(asked.data_ptr(), tokens, group, key_dim // 2 if paired else key_dim, value_dim),
                key_dim * cache.dtype.itemsize if cache.value_dim else 0,
                scale * gain,
                self._at(recipes.token_tiles, tile_tokens),
                len(self._batch[recipes.token_tiles, tile_tokens]),
                tile_tokens,
                self._at(recipes.visible_rows, cache.retention),
                *selected,
                *(splits, _tile_rows(cache), band.queries, unpacks, gain),
                *(scorer(dtype, band, form), mixer(dtype, band, form)),
                *((dealer(False), dealer(True)) if form == "dealt" else (0, 0)),
                *(sums.data_ptr() + skipped * value_dim, norms.data_ptr() + skipped * 2),
                *self._scratch(workers, room),
            )
        attend.merge(
            workers_for(sums.nbytes),
            *(sums.data_ptr(), norms.data_ptr(), parts, tokens * heads, heads, value_dim),
            *((0, 0) if sinks is None else (1, sinks.data_ptr())),
            out.data_ptr(),
        )

    def taps(self, state: States, values: Tensor, out: Tensor) -> None:
        workers = workers_for(out.nbytes)
        history.taps(
            workers,
            *self._state(state, out.dtype),
            *(values.shape[1], state.shape[-1], state.last_stride, out.itemsize // 4),
            *(values.data_ptr(), out.data_ptr()),
            *self._scratch(workers, history.CHANNELS * state.shape[-1] * out.itemsize),
        )

    def convolve(
        self,
        state: States,
        values: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        silu: bool,
        out: Tensor,
    ) -> None:
        workers = workers_for(out.nbytes * weight.shape[1])
        history.convolve(
            workers,
            *self._state(state, torch.float32),
            *(values.shape[1], state.shape[-1], state.last_stride),
            *(values.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr()),
            *(silu, out.data_ptr()),
            *self._scratch(workers, history.convolve_scratch_bytes(state.shape[-1])),
        )

    def delta(
        self,
        state: States,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        out: Tensor,
    ) -> None:
        heads, key_dim, value_dim = state.shape
        workers = workers_for(4 * out.numel() * key_dim)
        states.delta(
            workers,
            *self._state(state, torch.float32),
            *(heads, key_dim, value_dim, log_decay.shape[2]),
            state.transposed,
            state.dtype == torch.float32 and value_dim % STRIP == 0 and not state.transposed,
            *(preparer(1), advancer(1)),
            *((preparer(GROUP), advancer(GROUP)) if self._batch.longest_chunk >= GROUP else (0, 0)),
            *(tensor.data_ptr() for tensor in (queries, keys, values, log_decay, beta, out)),
            *self._scratch(workers, states.delta_scratch_bytes(key_dim, value_dim)),
        )

    def _at(self, *recipe: object) -> int:
        address: int = self._batch[_address, recipe]
        return address

    def _pages(self, cache: Rows, wide: torch.dtype = torch.float32) -> tuple[int, ...]:
        table = recipes.table_of(cache)
        return (
            *(cache.data.data_ptr(), cache.block_rows, cache.block_stride, cache.row_stride),
            *(cache.head_stride, cache.heads, cache.head_width, cache.dtype.itemsize),
            converter(cache.dtype, wide),
            *(self._at(*table), self._batch[table].shape[1]),
        )

    def _state(self, state: States, wide: torch.dtype) -> tuple[int, ...]:
        return (
            *(state.data.data_ptr(), state.block_stride, state.dtype.itemsize),
            *(converter(state.dtype, wide), converter(wide, state.dtype)),
            self._at(recipes.block_table, state.addressing),
            self._at(recipes.slot_mapping, state.addressing, 1),
            *(self._at(recipes.chunk_spans), self._batch.chunks),
        )

    def _scratch(self, workers: int, size: int) -> tuple[int, int]:
        """The address of `size` bytes for each worker, and the distance between two workers'."""
        size += -size % 128
        if self._room.shape[0] < workers * size:
            self._room = self._room.new_empty(workers * size)
        return self._room.data_ptr(), size
