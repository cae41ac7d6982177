"""The least time that a float32 multiply-add can take on this CPU."""

from functools import cache
from typing import Any, NamedTuple

import torch

from benchmarks.timing import wall_time
from multikv_optimized.kernels.cpu.native import inline, kernel
from multikv_optimized.kernels.cpu.vectors import LANES, Floats, add, load, multiply_add, store

_CHAINS, _TURNS = 12, 1 << 22


class _Peak(NamedTuple):
    turns: int
    numbers: Floats


@inline
def _turn(sums: Any, by: Any) -> Any:
    return (
        multiply_add(by, by, sums[0]),
        multiply_add(by, by, sums[1]),
        multiply_add(by, by, sums[2]),
    )


@inline
def _three(numbers: Any, first: int) -> Any:
    return load(numbers, first), load(numbers, first + 1), load(numbers, first + 2)


@kernel(_Peak)
def _peak(record: Any, worker: int, workers: int) -> None:
    numbers = record[0].numbers
    a, b, c, d = _three(numbers, 0), _three(numbers, 3), _three(numbers, 6), _three(numbers, 9)
    by = total = load(numbers, _CHAINS)
    for _ in range(record[0].turns // workers):
        a, b, c, d = _turn(a, by), _turn(b, by), _turn(c, by), _turn(d, by)
    for sums in a, b, c, d:
        total = add(total, add(sums[0], add(sums[1], sums[2])))
    store(numbers, (2 + worker) * 2 * LANES, total)


@cache
def multiply_add_seconds() -> float:
    """The time of one, among sums that never leave the registers, on all of torch's threads."""
    threads = torch.get_num_threads()
    numbers = torch.ones((2 + threads) * 2 * LANES)
    times = (wall_time(lambda: _peak(threads, _TURNS, numbers.data_ptr())) for _ in range(50))
    return min(times) / (_TURNS * _CHAINS * LANES)
