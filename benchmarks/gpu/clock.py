"""Times on the GPU: of CUDA graphs that start with a cold L2 cache, and of the floor."""

from collections.abc import Sequence
from functools import cache
from statistics import median
from unittest import mock

import torch
from torch import Tensor

from benchmarks.gpu.trial import Run
from benchmarks.timing import Work

_ROUNDS, _MATRIX = 25, 8192


def captured(run: Run) -> Run:
    """Runs it once, which compiles it. The call that it gives replays a graph of it."""
    run()
    graph = torch.cuda.CUDAGraph()
    # The step never changes, so the graph goes without its check of that, as a DecodeGraph does.
    with mock.patch("torch._assert_async"), torch.cuda.graph(graph):
        result = run()

    def replay(inputs: Run = run) -> Tensor:  # a graph does not keep its inputs alive
        graph.replay()
        return result

    return replay


def seconds(sides: Sequence[Work]) -> list[float]:
    """The median time of each, when they run in turn."""
    rounds = [[(_event(), _event()) for _ in sides] for _ in range(_ROUNDS)]
    for events in rounds:
        for side, (start, end) in zip(sides, events, strict=True):
            # A read leaves no dirty lines for the side to write back, and hides the host's launch.
            _ballast().sum()
            start.record()
            side()
            end.record()
    torch.cuda.synchronize()
    by_side = zip(*rounds, strict=True)
    return [median(start.elapsed_time(end) for start, end in each) / 1e3 for each in by_side]


def floors(needed_bytes: int, multiply_adds: int) -> dict[str, float]:
    """Three times that no kernel can beat."""
    byte, multiply_add, launch = _rates()
    return {"copy": needed_bytes * byte, "matmul": multiply_adds * multiply_add, "launch": launch}


@cache
def _rates() -> tuple[float, float, float]:
    """Seconds for a byte that a large copy reads or writes, a multiply-add, and a tiny graph."""
    source = _ballast()
    target, matrix = source.clone(), source.new_empty(_MATRIX, _MATRIX).normal_().bfloat16()
    runs = lambda: target.copy_(source), lambda: matrix @ matrix, target[:1].zero_
    copy, product, launch = seconds([captured(run) for run in runs])
    return copy / (2 * source.nbytes), product / _MATRIX**3, launch


@cache
def _ballast() -> Tensor:
    """Sixteen times as large as the L2 cache."""
    return torch.rand(4 * torch.cuda.get_device_properties(0).L2_cache_size, device="cuda")


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
