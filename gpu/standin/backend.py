"""`multikv check --backend gpu.standin.backend:StandIn`: the path `cuda` on the stand-in.

Each call runs that path's host code, whose launches are checked and not run. The path `numba` then
makes the same call on the same bytes, and its numbers fill the result.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, ClassVar, cast
from unittest import mock

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.utils._python_dispatch import _disable_current_modes

from gpu.standin.device import Device
from gpu.standin.memory import device_of
from gpu.standin.waiting import without_waiting
from multikv_conformance.judges.relay import OPERATIONS, with_tensors
from multikv_conformance.judges.served import ServedStore
from multikv_contract import Allocator, Index, Options, Plan, Store, Topology
from multikv_optimized import OptimizedBackend, paths
from multikv_optimized.kernels.gpu.runtime import Launch, intercepted
from multikv_optimized.slots import map_slots_with_numpy

_MOST_PROGRAMS = (2**31 - 1, 65535, 65535)


class StandIn(OptimizedBackend):
    """The device is plugged in from when the first of these is made until the last is closed."""

    # The suite takes these from the class that defines `store`.
    page_layouts, features = OptimizedBackend.page_layouts, OptimizedBackend.features
    gpu: ClassVar[Device] = Device()
    listeners: ClassVar[list[Callable[[Launch], None]]] = []
    _open: ClassVar[set["StandIn"]] = set()
    _plug: ClassVar[ExitStack] = ExitStack()

    def __init__(self) -> None:
        super().__init__("cuda", precision=cast(Any, self.precision))
        if not self._open:
            self._plug.enter_context(self.gpu.plugged_in())
            self._plug.enter_context(_sparing_the_host())
        self._open.add(self)

    def close(self) -> None:
        self._open.discard(self)
        if not self._open:
            self._plug.close()

    @property
    def name(self) -> str:
        return super().name.replace("cuda", "stand-in")

    def allocator(self, plan: Plan, options: Options) -> Allocator:
        return cast(Allocator, _Allocator(super().allocator(plan, options)))

    def store(self, topology: Topology, plan: Plan, index: Index, memory: Tensor) -> Store:
        launching = super().store(topology, plan, index, memory)
        with DisableTorchFunction():
            computing = OptimizedBackend("numba").store(topology, plan, index, memory)
        return cast(Store, _Store(launching, computing))

    def _require_path(self) -> paths.Path:
        return "cuda"


class RoundingStandIn(StandIn):
    """For `optimized:cuda:16bit`."""

    precision = "cache"


class _Allocator:
    def __init__(self, inner: Allocator) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def step(self, chunks: Any) -> Any:
        with queueing("step"):
            return self._inner.step(chunks)


class _Store:
    def __init__(self, launching: Store, computing: Store) -> None:
        self._launching, self._computing = launching, computing

    def __getattr__(self, name: str) -> Any:
        if name != "begin" and name not in OPERATIONS:
            return getattr(self._launching, name)

        def call(*arguments: Any, **keywords: Any) -> Any:
            with queueing(name):
                result = getattr(self._launching, name)(*arguments, **keywords)
            with DisableTorchFunction():
                numbers = getattr(self._computing, name)(*arguments, **keywords)
                for out, computed in zip(_tensors(result), _tensors(numbers), strict=True):
                    out.copy_(computed)
            return result

        return call


def _sparing_the_host() -> AbstractContextManager[object]:
    """Most of the suite's work is the reference's, on the host, where the rules only cost time."""
    plain = ServedStore.call

    def call(store: ServedStore, operation: str, *arguments: Any) -> Any:
        given = [store._memory]

        def note(tensor: Tensor) -> Tensor:
            given.append(tensor)
            return tensor

        with DisableTorchFunction():
            with_tensors(list(arguments), note)
            if not any(map(device_of, given)):
                return plain(store, operation, *arguments)
        return plain(store, operation, *arguments)

    return mock.patch.object(ServedStore, "call", call)


def _tensors(result: Any) -> list[Tensor]:
    if is_dataclass(result):
        return [getattr(result, field.name) for field in fields(result)]
    return [] if result is None else [result]


@contextmanager
def queueing(operation: str) -> Iterator[None]:
    """What runs inside may not wait for the device, and its launches go to the `listeners`."""
    with intercepted(_launch), without_waiting(operation):
        yield


def _launch(launch: Launch) -> None:
    name, grid = launch.kernel.name, launch.grid
    if len(grid) > 3 or not all(0 <= n <= m for n, m in zip(grid, _MOST_PROGRAMS, strict=False)):
        raise RuntimeError(f"{name} has the grid {grid}, and CUDA's largest is {_MOST_PROGRAMS}")
    current = torch.device("cuda", torch.cuda.current_device())
    with DisableTorchFunction(), _disable_current_modes():
        for argument, value in launch.arguments.items():
            if isinstance(value, Tensor) and value.numel() and device_of(value) != current:
                found = device_of(value) or value.device
                raise ValueError(f"{name} runs on {current}, and its {argument} is on {found}")
        if name == "map_slots":
            _map_slots(**launch.arguments)
        for listener in StandIn.listeners:
            listener(launch)


def _map_slots(
    slots: Tensor, table: Tensor, spans: Tensor, BLOCK_TOKENS: int, RING: bool, **_: object
) -> None:
    """The allocator's one kernel."""
    lengths, starts = spans.numpy().T[1:]
    mapped = map_slots_with_numpy(table.numpy(), starts, starts + lengths, BLOCK_TOKENS, RING)
    slots.copy_(torch.from_numpy(mapped))
