"""Bytes that the Triton kernels move, over the bytes that the work needs. It takes no GPU."""

from collections import Counter
from collections.abc import Iterator
from unittest.mock import patch

import torch

from benchmarks import occupancy
from benchmarks.scene import DEEPSEEK, GLM, LLAMA, MIB, QWEN, Attention, Scene, noise
from benchmarks.timing import Line, Skipped, Target, Work
from multikv_contract import Backend, Dtype, Reading
from multikv_optimized import OptimizedBackend, available_paths


def traffic(_: Backend) -> Iterator[Line]:
    if reason := available_paths()["interpreter"]:
        raise Skipped(reason)
    yield from _lines(LLAMA, "bfloat16", 2048)
    yield from _lines(QWEN, "bfloat16", 4096)
    yield from _lines(GLM, "bfloat16", 8192)
    yield from _lines(DEEPSEEK, "float8_e4m3fn", 8192)
    yield from occupancy.programs()


def _lines(model: Attention, name: Dtype, length: int) -> Iterator[Line]:
    scene = Scene(OptimizedBackend("interpreter"), model.cache(name), 1, length)
    slot, rows = scene.location.paged, noise(64, model.width, dtype=getattr(torch, name))
    scene.begin(0, len(rows))
    work = f"Triton write, {model.name}, {name}, {len(rows)} rows"
    yield _line(work, _moved(lambda: scene.store.write(slot, rows)), 2 * rows.nbytes, Target(1.1))

    scene.begin(length - 1, length)
    queries = noise(1, model.query_heads, model.key_dim, dtype=torch.bfloat16)
    needed = length * rows[0].nbytes + queries.nbytes + 4 * queries.numel()
    for requests, target in (64, Target(1.1)), (1, None):
        moved = _moved_by(requests, lambda: scene.store.attend(queries, [Reading(slot)], 1))
        work = f"Triton decode, a batch of {requests}, {model.name}, {name}, {length:,} tokens"
        yield _line(work, moved, requests * needed, target)


def _moved_by(requests: int, decode: Work) -> Counter[str]:
    """`decode` is one request's. Those of one length and as many splits move the same bytes."""
    from multikv_optimized.kernels.gpu import splits

    with patch.object(splits, "spare_items", wraps=splits.spare_items) as asked:
        occupancy.launches(decode)
    sms, _, *others = asked.call_args.args
    each, over = divmod(splits.spare_items(sms, requests, *others), requests)
    total: Counter[str] = Counter()
    for spare, count in (each, requests - over), (each + 1, over):
        if count:
            with patch.object(splits, "spare_items", return_value=spare):
                total.update({kernel: count * size for kernel, size in _moved(decode).items()})
    return total


def _moved(run: Work) -> Counter[str]:
    from multikv_optimized.kernels.gpu.checker import Checker

    with Checker().watching() as checker:
        run()
    return checker.moved


def _line(work: str, moved: Counter[str], needed: int, target: Target | None) -> Line:
    ours = f"{moved.total() / MIB:,.2f} MiB"
    if moved["merge"]:
        ours += f" (merge {moved['merge'] / MIB:,.2f})"
    return Line(work, ours, f"needed: {needed / MIB:,.2f} MiB", [moved.total() / needed], target)
