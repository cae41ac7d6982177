"""Tensors that behave as CUDA's do, on a machine that has none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default

from gpu.standin.memory import Memory, device_of, is_pinned, pin, tensors_in
from gpu.standin.waiting import wait
from multikv_conformance.memory import MOST_FILLED, new_pool
from multikv_optimized.kernels.gpu.splits import H100_SMS

CAPACITY = 6 * 2**30
"""What a small GPU has free. The suite must fit it."""
_HOST = torch.device("cpu")
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}


class Device(TorchFunctionMode):
    """While it is `plugged_in`, torch has two H100s, with little memory between them."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        super().__init__()
        self.memory, self.current = Memory(capacity), 0
        self._own: dict[object, Callable[..., object]] = {
            _getter("device"): lambda tensor: device_of(tensor) or tensor.device,
            _getter("is_cuda"): lambda tensor: device_of(tensor) is not None,
            _getter("is_cpu"): lambda tensor: device_of(tensor) is None and tensor.is_cpu,
            Tensor.to: self._to,
            Tensor.cpu: lambda tensor: self._to(tensor, _HOST),
            Tensor.cuda: lambda tensor, device="cuda", **how: self._to(tensor, device, **how),
            Tensor.type_as: self._to,
            Tensor.copy_: _copy,
            Tensor.tolist: _tolist,
            Tensor.numpy: lambda tensor, **how: _on_host(tensor).numpy(**how),
            Tensor.__array__: lambda tensor, dtype=None: np.asarray(_on_host(tensor), dtype),
            Tensor.pin_memory: lambda tensor: pin(_on_host(tensor).clone()),
            Tensor.is_pinned: is_pinned,
            Tensor.__getitem__: self._get,
            Tensor.__setitem__: _set,
            torch._C._nn._parse_to: torch._C._nn._parse_to,
            torch._has_compatible_shallow_copy_type: torch._has_compatible_shallow_copy_type,
        }

    @contextmanager
    def plugged_in(self) -> Iterator["Device"]:
        h100 = SimpleNamespace(name="stand-in", major=9, minor=0, multi_processor_count=H100_SMS)
        answers: dict[str, Any] = {
            "current_device": lambda: self.current,
            "device_count": lambda: 2,
            "_exchange_device": self._make_current,
            "_maybe_exchange_device": self._make_current,
            "get_device_properties": lambda device=None: h100,
            "mem_get_info": lambda device=None: (self.memory.free, self.memory.capacity),
            "synchronize": lambda device=None: wait("synchronize"),
        }
        with mock.patch.multiple(torch.cuda, **answers), self:
            yield self

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if own := self._own.get(function):
            return own(*arguments, **keywords)
        if function.__name__ in ("__get__", "__set__", "device"):
            return function(*arguments, **keywords)
        target = keywords.get("device")
        if target is None and default.CURRENT_DEVICE and function in default._device_constructors():
            target = default.CURRENT_DEVICE
        if target is not None or keywords.get("pin_memory"):
            return self._make(function, arguments, keywords, self._named(target or _HOST))
        given = [*tensors_in(arguments), *tensors_in(keywords.values())]
        if not any(map(device_of, given)):
            return function(*arguments, **keywords)
        device = _common_device(function.__name__, given)
        if function.__name__ in _PRODUCTS:
            arguments = [_as_multiplied(each) for each in arguments]
        result = function(*arguments, **keywords)
        for tensor in tensors_in([result]):
            self.memory.place(tensor, device)
        return result

    def _make_current(self, index: int) -> int:
        before, self.current = self.current, index if index >= 0 else self.current
        return before

    def _named(self, device: Any) -> torch.device:
        named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        is_current = named.type == "cuda" and named.index is None
        return torch.device("cuda", self.current) if is_current else named

    def _make(self, function: Any, arguments: Any, keywords: Any, target: torch.device) -> Any:
        on_host = keywords | {"device": _HOST if target.type == "cuda" else target}
        if on_host.pop("pin_memory", False):
            return pin(function(*arguments, **on_host))
        if function in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor):
            return self._to(function(*arguments, **on_host), target)
        if target.type != "cuda":
            return function(*arguments, **on_host)
        if keywords.get("generator"):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if function is torch.full and np.prod(arguments[0]) > MOST_FILLED:
            [size], byte = arguments  # only the pages that are touched take the CPU's memory
            return self.memory.place(new_pool(size, byte, "cpu"), target)
        return self.memory.place(function(*arguments, **on_host), target)

    def _to(self, tensor: Tensor, *where: Any, copy: bool = False, **how: Any) -> Tensor:
        source = device_of(tensor) or tensor.device
        named, dtype, is_queued, _ = torch._C._nn._parse_to(*where, **how)
        like = next(filter(None, map(device_of, tensors_in(where))), None)
        target = like or (source if named is None else self._named(named))
        if target.type != "cuda" and source.type != "cuda":
            return tensor.to(target, dtype, copy=copy)
        moved = tensor.to(dtype or tensor.dtype, copy=copy or target != source)
        if source.type != target.type and not (is_queued and is_pinned(tensor)):
            wait(f"a copy from {source} to {target}")
        return self.memory.place(moved, target) if target.type == "cuda" else moved

    def _get(self, tensor: Tensor, index: Any) -> Tensor:
        _check_index(tensor, index)
        device = device_of(tensor)
        return self.memory.place(tensor[index], device) if device else tensor[index]


def _getter(attribute: str) -> object:
    return getattr(Tensor, attribute).__get__


def _common_device(name: str, given: list[Tensor]) -> torch.device:
    """A single number may stay on the host."""
    devices = {device_of(each) or _HOST for each in given if each.ndim or device_of(each)}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device: {name} got {found}")
    return devices.pop()


def _as_multiplied(operand: Any) -> Any:
    """Where TF32 is allowed, a product sees 10 bits of a float32's mantissa."""
    if not isinstance(operand, Tensor):
        return operand
    if not operand.is_floating_point():
        raise NotImplementedError(f"CUDA has no matrix product of {operand.dtype}")
    if operand.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return (operand.view(torch.int32) & -(2**13)).view(torch.float32)
    return operand


def _on_host(tensor: Tensor) -> Tensor:
    if device := device_of(tensor):
        raise TypeError(f"the tensor is on {device}: use Tensor.cpu() to copy it to the host first")
    return tensor


def _tolist(tensor: Tensor) -> Any:
    if device_of(tensor):
        wait("tolist")
    return tensor.tolist()


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    ends = [*tensors_in((source, target))]
    crosses = len({device_of(end) is None for end in ends}) > 1
    if crosses and not (non_blocking and any(map(is_pinned, ends))):
        wait("a copy between the host and the device")
    return target.copy_(source)


def _check_index(tensor: Tensor, index: Any) -> bool:
    """Whether the index holds arrays. Those of the host are copied to the tensor's device."""
    parts = index if isinstance(index, tuple) else (index,)
    arrays = [part for part in parts if isinstance(part, Tensor | list | np.ndarray)]
    for array in arrays:
        if isinstance(array, Tensor) and device_of(array):
            _common_device("indexing", [tensor, array])
        elif device_of(tensor):
            wait("indexing by an array of the host's")
    return bool(arrays)


def _set(tensor: Tensor, index: Any, value: Any) -> None:
    scatters = _check_index(tensor, index)
    if isinstance(value, Tensor) and value.ndim and device_of(value) != device_of(tensor):
        if scatters:
            _common_device("index_put_", [tensor, value])
        wait("a copy between the host and the device")
    tensor[index] = value
