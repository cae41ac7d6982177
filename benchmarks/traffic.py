"""Bytes that the Triton kernels move, over the bytes that the work needs. It takes no GPU."""

from collections.abc import Iterator
from unittest.mock import patch

import torch

from benchmarks.scene import GLM, LLAMA, MIB, QWEN, Attention, Scene, noise
from benchmarks.timing import Line, Skipped, Target, Work
from multikv_contract import Backend, Reading
from multikv_optimized import OptimizedBackend, available_paths


def traffic(_: Backend) -> Iterator[Line]:
    if reason := available_paths()["interpreter"]:
        raise Skipped(reason)
    for model, length in (LLAMA, 2048), (QWEN, 4096), (GLM, 8192):
        yield from _lines(model, length)


def _lines(model: Attention, length: int) -> Iterator[Line]:
    from multikv_optimized.kernels.gpu import tiles

    scene = Scene(OptimizedBackend("interpreter"), model.cache("bfloat16"), 1, length)
    slot, rows = scene.location.paged, noise(64, model.width, dtype=torch.bfloat16)
    scene.begin(0, len(rows))
    work = f"Triton write, {model.name}, {len(rows)} rows"
    yield _line(work, lambda: scene.store.write(slot, rows), 2 * rows.nbytes)

    scene.begin(length - 1, length)
    queries = noise(1, model.query_heads, model.key_dim, dtype=torch.bfloat16)
    needed = 2 * length * model.width + queries.nbytes + 4 * queries.numel()
    # Requests of one length move the same bytes, so one on its share of the GPU stands for all.
    for batch in 64, 1:
        with patch.object(tiles, "WARPS", tiles.WARPS // batch):
            work = f"Triton decode, {model.name}, {batch} × {length:,} tokens"
            yield _line(
                work, lambda: scene.store.attend(queries, [Reading(slot)], 1), needed, batch
            )


def _line(work: str, run: Work, needed: int, batch: int = 1) -> Line:
    from multikv_optimized.kernels.gpu.checker import Checker

    with Checker().watching() as checker:
        run()
    moved = checker.moved.total()
    ours, peer = (f"{batch * size / MIB:,.2f} MiB" for size in (moved, needed))
    return Line(work, ours, f"needed: {peer}", [moved / needed], Target(1.1))
