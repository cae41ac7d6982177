"""What the model runner needs of a GPU: tensors that say they are on one, streams and graphs.

vLLM takes other paths for tensors on a CPU, and those are not the ones that serve.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import GridExecutor

from multikv_conformance.backends.vllm import device

GPU = torch.device("cuda", 0)


class Idle:
    """Takes any call and does nothing, as a stream or an event does where nothing overlaps."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __getattr__(self, name: str) -> "Idle":
        return Idle()

    def __call__(self, *_: object, **__: object) -> "Idle":
        return self

    def __enter__(self) -> "Idle":
        return self

    def __exit__(self, *_: object) -> None:
        pass


class Graph:
    """A replay has the numbers and the tensors of its capture, with what is in them now."""

    capturing: ClassVar["Graph | None"] = None

    def __init__(self) -> None:
        self._work: list[Callable[[], None]] = []

    @classmethod
    def launch(cls, work: Callable[[], None]) -> None:
        if cls.capturing:
            cls.capturing._work.append(work)
        else:
            work()

    def replay(self) -> None:
        for work in self._work:
            work()


@contextmanager
def _capture(graph: Graph, *_: object, **__: object) -> Iterator[None]:
    with patch.object(Graph, "capturing", graph):
        yield


class _OnGpu(torch.Tensor):
    """torch gives this class to whatever is computed from one."""

    device, is_cuda, is_cpu = GPU, True, False


class _Placing(TorchFunctionMode):
    """Makes in the CPU's memory what is asked for on the GPU. A move between the two copies."""

    def __init__(self, made: dict[int, torch.Tensor] | None) -> None:
        super().__init__()
        self._made = made

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = self._placed(function, arguments, dict(keywords or {}))
        if self._made is not None and isinstance(result, _OnGpu):
            self._made[result.untyped_storage().data_ptr()] = result
        return result

    def _placed(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        keywords.pop("pin_memory", None)
        if function is torch.Tensor.pin_memory:
            return arguments[0].clone()
        place = "cpu" if function is torch.Tensor.cpu else keywords.get("device")
        moves = function is torch.Tensor.to or function is torch.Tensor.cpu
        if moves and len(arguments) > 1 and isinstance(arguments[1], str | torch.device):
            place, arguments = arguments[1], (arguments[0], "cpu", *arguments[2:])
        if place is None:
            return function(*arguments, **keywords)
        on_gpu = torch.device(place).type == GPU.type
        made = function(
            *arguments, **keywords | ({"device": "cpu"} if "device" in keywords else {})
        )
        if moves and on_gpu != isinstance(arguments[0], _OnGpu):
            made = made.clone()
        return made.as_subclass(_OnGpu if on_gpu else torch.Tensor)


def _plain(launch: Callable[..., None]) -> Callable[..., None]:
    """The interpreter is faster if it sees tensors as they are."""

    def plainly(*arguments: Any, **keywords: Any) -> None:
        with torch._C.DisableTorchFunction():
            launch(*arguments, **keywords)

    return plainly


@contextmanager
def as_on_a_gpu(made: dict[int, torch.Tensor] | None) -> Iterator[None]:
    """`made` gets a tensor of each storage that is on the GPU."""
    stand_ins = {
        "torch.Stream": Idle,
        "torch.Event": Idle,
        "torch.cuda.current_stream": Idle,
        "torch.cuda.CUDAGraph": Graph,
        "torch.cuda.graph": _capture,
        "torch.accelerator.set_stream": Idle,
        "torch.accelerator.empty_cache": Idle,
        "torch.accelerator.get_memory_info": lambda *_: (0, 0),
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        stack.enter_context(device.running())
        stack.enter_context(patch.object(GridExecutor, "__call__", _plain(GridExecutor.__call__)))
        stack.enter_context(_Placing(made))
        yield
