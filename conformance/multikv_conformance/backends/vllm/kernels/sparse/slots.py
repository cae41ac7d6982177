"""The kernels that turn a reading into rows of a request, and those into slots of a cache."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from multikv_conformance.backends.vllm import device
from multikv_conformance.backends.vllm.kernels.batch import Batch
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.sparse import inputs
from multikv_conformance.backends.vllm.kernels.sparse.inputs import Paged
from multikv_contract import Selection

MLA = "vllm.v1.attention.backends.mla"
CACHE_UTILS = "vllm.models.deepseek_v4.common.ops.cache_utils"
RUN = 4  # tokens that GLM's and Qwen's indexers select together
_WIDEST = 128  # rows of one reading, for the interpreter takes them a tile at a time


class Indices(NamedTuple):
    """[tokens, width], with -1 after the first `counts` of each token. int32."""

    numbers: Tensor
    counts: Tensor

    def read(self) -> Tensor:
        """Attention goes by the counts: whatever stands after them becomes -1."""
        return self.numbers.where(torch.arange(self.numbers.shape[1]) < self.counts[:, None], -1)


def listed(selection: Selection) -> Indices:
    counts = selection.counts.contiguous()
    return Indices(Indices(selection.rows.contiguous(), counts).read(), counts)


def whole_runs(batch: Batch, selection: Selection) -> Tensor | None:
    """If an indexer selected some runs and the tokens after the last run: those runs."""
    most, (rows, counts) = selection.rows.shape[1] // RUN - 1, listed(selection)
    rows, counts, lengths = rows[: batch.tokens], counts[: batch.tokens], batch.positions() + 1
    complete = (lengths // RUN).clamp(max=most)
    if most < 1 or not torch.equal(counts.long(), complete * RUN + lengths % RUN):
        return None
    runs = (rows[:, : (most + 1) * RUN] // RUN).reshape(len(rows), -1, RUN)
    is_run = (runs == runs[..., :1]).all(2) | (torch.arange(most + 1) >= complete[:, None])
    is_tail = (rows >= (lengths // RUN * RUN)[:, None]).sum(1) == lengths % RUN
    if not (is_run.all() and is_tail.all()):
        return None
    chosen = runs[:, :most, 0].where(torch.arange(most) < complete[:, None], -1)
    return pad(chosen, (0, 0, 0, batch.padding), value=-1)


def require_readable(call: Call, pages: Paged, selection: Selection | None) -> None:
    cache = pages.cache
    is_window = cache.keep == "window" and cache.tokens_per_row == 1
    is_compressed = cache.keep == "all" and cache.tokens_per_row > 1
    is_sparse = cache.keep != "ring" and (selection or is_window or is_compressed)
    call.require(is_sparse, "sparse attention reads a selection, a window or compressed rows")
    longest = min(cache.span or 2**62, max(call.batch.ends)) // cache.tokens_per_row
    width = selection.rows.shape[1] if selection else longest
    call.require(width <= _WIDEST, "the reading is too long for the interpreter")


def of_reading(call: Call, pages: Paged, selection: Selection | None) -> Indices:
    """Each token's slots: block * rows of a block + row."""
    if selection:
        return of_rows(call, pages, listed(selection).numbers)
    if pages.cache.keep == "window":
        return _of_window(call, pages)
    return all_compressed(call, pages, call.batch.tokens + call.batch.padding)[0]


def of_rows(call: Call, pages: Paged, rows: Tensor) -> Indices:
    batch = call.batch
    found = call.kernel(f"{CACHE_UTILS}:compute_global_topk_indices_and_lens")(
        pad(rows, (0, 3))[:, : rows.shape[1]],
        inputs.requests(batch),
        batch.block_table(pages),
        inputs.block_rows(pages),
        inputs.is_real(batch),
    )
    return Indices(*found)


def all_compressed(call: Call, pages: Paged, decodes: int) -> tuple[Indices, Tensor]:
    """Every visible row: as slots for the first `decodes` tokens, and as rows for the others."""
    batch = call.batch
    count = batch.tokens + batch.padding
    *found, rows = call.kernel("vllm.models.deepseek_v4.sparse_mla:build_c128a_topk_metadata")(
        inputs.positions(batch),
        pages.cache.tokens_per_row,
        decodes,
        inputs.requests(batch),
        batch.block_table(pages),
        inputs.block_rows(pages),
        inputs.is_real(batch).long() - 1,
        inputs.stale(count, 2 * _WIDEST),
        inputs.stale(count),
        inputs.stale(count, 3 * _WIDEST),
        max_compressed_tokens=_WIDEST,
    )
    return Indices(*found), rows


def of_new_rows(call: Call, pages: Paged) -> Tensor:
    """For each token and the padding, the slot of the row that it completes, or -1."""
    batch = call.batch
    if pages.cache.tokens_per_row == 1:
        return batch.slot_mapping(pages)
    count = batch.tokens + batch.padding
    found: Tensor = call.kernel(f"{MLA}.compressor_utils:get_compressed_slot_mapping")(
        count,
        batch.slot_mapping(pages),
        batch.query_start_loc(batch.padding),
        batch.seq_lens(batch.padding),
        batch.block_table(pages, batch.padding),
        inputs.block_rows(pages),
        pages.cache.tokens_per_row,
        out=inputs.stale(count + 1, dtype=torch.int64),
    )
    return found


def _of_window(call: Call, pages: Paged) -> Indices:
    batch, span = call.batch, pages.cache.span or 0
    count, width = batch.tokens + batch.padding, min(span, _WIDEST)
    found, no_image = Indices(inputs.stale(count, width), inputs.stale(count)), inputs.stale(count)
    kernel = device.find(f"{MLA}.sparse_swa:_COMPUTE_SWA_INDICES_AND_LENS_KERNEL")
    first = call.choose(0, batch.lengths[0])  # vLLM launches it for decodes, then for prefills
    for start, end in ((0, first), (first, count)):
        if start < end:
            call.fitted(kernel, "compute_swa_indices_and_lens")(
                *(each[start:end] for each in found),
                span,
                width,
                no_image,
                no_image,
                batch.query_start_loc(),
                batch.seq_lens(),
                inputs.requests(batch),
                inputs.is_real(batch),
                batch.block_table(pages),
                inputs.block_rows(pages),
                torch.zeros_like(batch.seq_lens()),
                num_tokens=end - start,
                token_offset=start,
            )
    return found
