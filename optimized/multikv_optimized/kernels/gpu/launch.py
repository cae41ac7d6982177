"""The Triton paths: they give each kernel its arguments and its grid.

Nothing here reads from the device, and no grid depends on a request's length, only on the width of
a table, which doubles. Each operation starts with `guard`, for the sake of graphs.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from multikv_contract import Pooling, Selection
from multikv_optimized.kernels import batch as recipes
from multikv_optimized.kernels.batch import Batch, Recipe
from multikv_optimized.kernels.geometry import Rows, States
from multikv_optimized.kernels.gpu import history, reading, rows, states, tiles
from multikv_optimized.kernels.gpu.arguments import page_heads, pages, raw, writing
from multikv_optimized.kernels.gpu.staging import Staging, upload
from multikv_optimized.kernels.protocol import Move
from multikv_optimized.sizes import ceil_div


class TritonKernels:
    """The `Kernels` of a GPU, or of Triton's interpreter."""

    captures = True

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._staged = Staging(memory.device)

    def begin(self, batch: Batch) -> None:
        self._batch = batch
        self._staged.begin(batch)

    def array(self, recipe: Recipe) -> Tensor:
        array = self._staged[recipe]
        if not array.numel():  # no operation follows, and a later step may need one
            self._staged.guard()
        return array

    def copy(self, moves: Sequence[Move]) -> None:
        table, memory = np.array(moves, dtype=np.int64), self._memory
        unit = 1
        if not (table % 16).any() and memory.storage_offset() % 16 == 0:
            table, unit = table // 16, 4
            memory = memory[: len(memory) // 4 * 4].view(torch.int32)
        words = 2 * tiles.NUMBERS
        each = ceil_div(int(table[:, 2].max()) * unit, words)
        rows.copy(
            len(moves) * each,
            tiles=each,
            memory=memory,
            moves=upload(table, memory.device),
            UNIT=unit,
            WORDS=words,
            num_warps=8,
        )

    def write(self, cache: Rows, new_rows: Tensor) -> None:
        self._staged.guard()
        where, tokens_per_row = cache.paged_by, cache.retention.tokens_per_row
        tile_rows, tile_columns = tiles.flat(cache.width)
        rows.write(
            ceil_div(len(new_rows), tile_rows),
            ceil_div(cache.width, tile_columns),
            **pages(cache) | writing(cache) | page_heads(cache),
            rows=raw(new_rows),
            closing_tokens=self._staged[recipes.closing_tokens, tokens_per_row],
            slots=self._staged[recipes.slot_mapping, where, where.block_tokens],
            count=len(new_rows),
            BLOCK_TOKENS=where.block_tokens,
            TOKENS_PER_ROW=tokens_per_row,
            HEAD_WIDTH=cache.head_width,
            ROWS=tile_rows,
            COLUMNS=tile_columns,
            num_warps=8,
        )

    def pool(self, cache: Rows, new_rows: Tensor, pooling: Pooling, out: Tensor) -> None:
        self._staged.guard()
        count, channels = out.shape
        ratio, bias = pooling.ratio, pooling.bias
        tile = tiles.pooling(ratio * (2 if pooling.overlap else 1), channels)
        runs = recipes.pooled_runs, cache.retention.tokens_per_row, ratio, pooling.again
        rows.pool(
            ceil_div(count, tile["RUNS"]),
            ceil_div(channels, tile["COLUMNS"]),
            **reading.through_table(self._staged, cache) | page_heads(cache) | tile,
            out=out,
            rows=raw(new_rows),
            runs=self._staged[runs],
            bias=bias,
            count=count,
            HEAD_WIDTH=cache.head_width,
            RATIO=ratio,
            GATES=0 if bias is None else bias.shape[1],
            CHANNELS=channels,
        )

    def select(self, cache: Rows, queries: Tensor, weights: Tensor, out: Selection) -> None:
        self._staged.guard()
        reading.run_selection(self._staged, self._batch, cache, queries, weights, out)

    def attend(
        self,
        queries: Tensor,
        readings: Sequence[tuple[Rows, Selection | None]],
        scale: float,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        self._staged.guard()
        reading.run_attention(self._staged, self._batch, queries, readings, scale, sinks, out)

    def taps(self, state: States, values: Tensor, out: Tensor) -> None:
        self._staged.guard()
        history.run_taps(self._staged, state, values, out)

    def convolve(
        self,
        state: States,
        values: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        silu: bool,
        out: Tensor,
    ) -> None:
        self._staged.guard()
        history.run_convolution(self._staged, state, values, weight, bias, silu, out)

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
        self._staged.guard()
        heads, key_dim, value_dim = state.shape
        inputs = {"queries": queries, "keys": keys, "log_decay": log_decay}
        shared = inputs | {"HEADS": heads, "KEY_DIM": key_dim, "DECAYS": log_decay.shape[2]}
        carrying = shared | pages(state) | writing(state)
        carrying.update(
            out=out,
            values=values,
            table=self._staged[recipes.block_table, state.addressing],
            slots=self._staged[recipes.slot_mapping, state.addressing, 1],
            spans=self._staged[recipes.chunk_spans,],
            VALUE_DIM=value_dim,
            KEY_STRIDE=1 if state.transposed else value_dim,
            VALUE_STRIDE=state.last_stride,
        )
        if self._batch.longest_chunk < tiles.SEGMENTS_FROM:
            tile = tiles.delta_steps(heads, key_dim, value_dim)
            grid = ceil_div(heads, tile["HEAD_TILE"]), ceil_div(value_dim, tile["VALUES"])
            states.delta_steps(self._batch.chunks, *grid, **carrying | tile, beta=beta)
            return
        size = tiles.SEGMENT
        segments = self._staged[recipes.token_tiles, size]
        solved = out.new_empty((len(segments), heads, 2, size, size))
        states.delta_solve(
            len(segments),
            heads,
            **shared | tiles.DELTA_SOLVE,
            solved=solved,
            beta=beta,
            segments=segments,
        )
        tile = tiles.delta_segments(key_dim, value_dim)
        states.delta_segments(
            self._batch.chunks,
            heads,
            ceil_div(value_dim, tile["VALUES"]),
            **carrying | tile,
            solved=solved,
            first_segments=self._staged[recipes.first_tiles, size],
        )
