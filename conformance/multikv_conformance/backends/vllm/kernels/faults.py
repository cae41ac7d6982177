"""Recognising the known failures of vLLM's kernels, each by its symptom and its input."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.pages import Pages
from multikv_contract import PagedCache

_ATTENTION = ("kernel_unified_attention", "kernel_unified_attention_diffkv")
_RESULTS = ("output_ptr", "segm_output_ptr", "segm_max_ptr", "segm_expsum_ptr")
_TILE = 32


@contextmanager
def in_attention(call: Call, group: int, batch: Any, block: int) -> Iterator[None]:
    """`group` is the number of query heads that share a head of the cache."""
    from multikv_optimized.kernels.gpu.checker import Checker, KernelFault

    races = []

    def is_known_race(fault: KernelFault) -> bool:
        is_known = fault.kernel in _ATTENTION and fault.argument in _RESULTS
        is_known = is_known and group & (group - 1) != 0 and batch.max_query_len > 1
        races.append(is_known)
        return is_known and not call.strict

    # Whichever of two such programs runs last decides the result, so both orders are judged.
    checker = Checker(excuses=is_known_race, backwards=call.choose(False, True))
    try:
        with checker.watching():
            yield
    except KernelFault as fault:
        tiled = -(-batch.max_seq_len // _TILE) * _TILE
        is_short = batch.block_table.shape[1] * block < tiled
        is_past = "reads out of bounds" in str(fault) and "past block_tables_ptr" in str(fault)
        if fault.kernel in _ATTENTION and is_past and is_short:
            call.known("table-overread")
        raise
    if races:
        call.known_once("twice-stored-result")


def after_attention(
    call: Call, pages: Pages[PagedCache], result: Tensor, *, is_local: bool
) -> None:
    """NaN, and only in requests whose first block has been freed."""
    batch, cache = call.batch, pages.cache
    has_nan = [own.isnan().any() for own in torch.split(result[: batch.tokens], batch.lengths)]
    is_freed = (batch.block_table(pages)[:, 0] == 0).tolist()
    if any(has_nan) and all(freed for nan, freed in zip(has_nan, is_freed, strict=True) if nan):
        if cache.keep == "chunk" and not is_local:
            call.known("freed-chunk-nan")
        if cache.keep == "window" and cache.parts:
            call.known("freed-scale-nan")
