"""The device that vLLM is told it has: a CPU on which its Triton kernels run in the interpreter.

vLLM's own CPU platform would not do, for it puts torch code in the place of kernels.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from typing import Any
from unittest import mock

from multikv_contract import Unsupported
from multikv_optimized.paths import NO_TRITON, ask_for_interpreter

CAPABILITY = (9, 0)
_NETWORK = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")
# Importing one of these packages would import its whole model. Their kernels need none of it.
_MODELS = ("vllm.models.deepseek_v4", "vllm.models.glm5next")
_importing: list[str] = []


@cache
def set_up() -> str | None:
    """Why vLLM's Triton code cannot run in this process, or None. Call it before importing vLLM."""
    obstacle = _ask_for_triton()
    trouble = use_platform("cpu", "interpreter", CAPABILITY)
    return obstacle or trouble


@cache
def use_platform(kind: str, name: str, capability: tuple[int, int]) -> str | None:
    """Gives vLLM a platform that needs none of its compiled code, or says why it cannot."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    sys.addaudithook(_refuse_network)
    try:
        platforms: Any = import_module("vllm.platforms")
        interface = import_module("vllm.platforms.interface")
        platforms._current_platform = _platform(interface, kind, name, capability)
        # vLLM turns Triton off if it finds no driver, a CPU build, or no installed version at all.
        with (
            mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if kind == "cpu" else {}),
            mock.patch("vllm.platforms.vllm_version_matches_substr", return_value=False),
        ):
            has_triton = import_module("vllm.triton_utils").HAS_TRITON
    except (ImportError, AttributeError) as error:
        return f"this vLLM's platform cannot be set: {error}"
    return None if has_triton else "this vLLM turned Triton off"


def find(path: str) -> Any:
    """`vllm.<module>` or `vllm.<module>:<name>`, imported off the network, with Triton at work.

    Raises `Unsupported`, naming what is missing.
    """
    if obstacle := set_up():
        raise Unsupported(f"vLLM's Triton kernels cannot run: {obstacle}")
    return imported(path)


def imported(path: str, *models: str) -> Any:
    """As `find`, on whichever platform is in use. `models` are more packages to leave out."""
    module, _, name = path.partition(":")
    _importing.append(module)
    try:
        _leave_model_out(module, (*_MODELS, *models))
        found = import_module(module)
    except ImportError as error:
        raise Unsupported(f"{module} cannot be imported: {error}") from None
    finally:
        _importing.pop()
    if name and not hasattr(found, name):
        raise Unsupported(f"this vLLM lacks {module}.{name}")
    return getattr(found, name) if name else found


@contextmanager
def running() -> Iterator[None]:
    """Around calls that launch kernels: the interpreter is corrected, and torch sees a GPU."""
    from multikv_optimized.kernels.gpu.interpreter import corrected

    with (
        mock.patch("torch.cuda.get_device_capability", _capability),
        mock.patch("torch.accelerator.device_index", nullcontext),
        corrected(),
    ):
        yield


@contextmanager
def on_gpu() -> Iterator[None]:
    """Around wrappers that refuse a CPU's tensors, or that count the GPU's processors."""
    small = SimpleNamespace(multi_processor_count=8)
    with (
        mock.patch("torch.Tensor.is_cuda", True),
        mock.patch("torch.Tensor.is_cpu", False),
        mock.patch("torch.cuda.get_device_properties", return_value=small),
    ):
        yield


def _leave_model_out(module: str, packages: tuple[str, ...]) -> None:
    for package in packages:
        is_due = module.startswith(f"{package}.") and package not in sys.modules
        if is_due and (spec := find_spec(package)):
            sys.modules[package] = module_from_spec(spec)


def _capability(*_: object) -> tuple[int, int]:
    return CAPABILITY


def _ask_for_triton() -> str | None:
    if not find_spec("triton"):
        return NO_TRITON
    try:
        ask_for_interpreter()
    except Unsupported as refusal:
        return str(refusal)
    return None


def _platform(interface: Any, kind: str, device: str, capability: tuple[int, int]) -> Any:
    members = {
        "device_type": kind,
        "get_device_capability": lambda *_, **__: interface.DeviceCapability(*capability),
        "get_device_name": lambda *_, **__: device,
        "is_arch_support_pdl": lambda *_: kind == "cuda" and capability >= (9, 0),
        "is_pin_memory_available": lambda *_: False,
        "import_kernels": lambda *_: None,
    }
    methods = {name: classmethod(one) if callable(one) else one for name, one in members.items()}
    return type("TritonOnly", (interface.UnspecifiedPlatform,), methods)()


def _refuse_network(event: str, _: object) -> None:
    """Some of vLLM's modules look for kernels on the network when they are imported."""
    if _importing and event in _NETWORK:
        raise OSError(f"{_importing[-1]} is imported off the network")
