"""Defining and launching Triton kernels. Every launch goes through `Kernel.__call__`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

INTERPRETED = type(tl.sum).__name__ == "InterpretedFunction"


class Launch(NamedTuple):
    kernel: "Kernel"
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    def run(self) -> None:
        if INTERPRETED:
            from multikv_optimized.kernels.gpu.checker import strictly

            # An access out of bounds may give right results in the interpreter, and stop a GPU.
            with strictly(self.kernel.writes):
                self.kernel.function[self.grid](**self.arguments)
        else:
            self.kernel.function[self.grid](**self.arguments)


_handlers: list[Callable[[Launch], None]] = [Launch.run]


@contextmanager
def intercepted(handler: Callable[[Launch], None]) -> Iterator[None]:
    """Hands every launch to `handler`, which may run it or only note it."""
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.pop()


class Kernel:
    def __init__(self, function: Callable[..., None], writes: str, varying: str) -> None:
        self.name, self.writes = function.__name__, writes.split()
        self.function = triton.jit(function, do_not_specialize=varying.split())
        KERNELS.append(self)

    def __call__(self, *grid: int, **arguments: Any) -> None:
        # Triton launches on the current device, wherever the tensors are.
        result = arguments[self.writes[0]]
        with torch.cuda.device(result.device) if result.is_cuda else nullcontext():
            # Fused multiply-adds are Triton's default today, which it has announced it may change.
            _handlers[-1](Launch(self, grid, arguments | {"enable_fp_fusion": True}))


KERNELS: list[Kernel] = []


def kernel(*, writes: str, varying: str = "") -> Callable[[Callable[..., None]], Kernel]:
    """`writes` names the arguments that the kernel stores through.

    `varying` names the integers that change from step to step, and must cause no compilation.
    """
    return lambda function: Kernel(function, writes, varying)


def inline(function: Callable[..., Any]) -> Any:
    """A part of a kernel."""
    return triton.jit(function)
