"""From a name on the command line to a candidate."""

import importlib
import os
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from traceback import extract_tb
from typing import Any

from multikv_conformance.backends.candidate import METHODS, REFERENCE, Candidate, Completed
from multikv_conformance.machine import blame_machine, naming_missing_packages
from multikv_contract import BadInput, MultikvError
from multikv_contract.errors import suggestion
from multikv_optimized import OptimizedBackend, available_paths

ENTRY_POINTS = "multikv.backends"
_BUILT_IN = {
    "reference:scheduler": "multikv_conformance.backends.candidate:ScheduledReference",
    "llama.cpp": "multikv_conformance.backends.llama_cpp:LlamaCppBackend",
    "sglang": "multikv_conformance.backends.sglang:SglangBackend",
    "vllm": "multikv_conformance.backends.vllm:VllmBackend",
}
_PATHS: dict[str, Any] = {f"optimized:{path}": path for path in ("numba", "interpreter", "cuda")}
_ROUNDING: dict[str, Any] = {f"optimized:{path}:16bit": path for path in ("interpreter", "cuda")}


def load_candidate(arguments: tuple[str, str]) -> Candidate:
    """`arguments` are `("--backend", name)` or `("--exec", command)`. Close it after use."""
    option, name = arguments
    if option == "--exec":
        from multikv_conformance.backends.protocol.client import EngineBackend

        return Candidate(Completed(EngineBackend(name), name), arguments)
    backend = Completed(_backend(name), name)
    absent = [module for module in ("torch", "numba", "triton") if find_spec(module) is None]
    if name == "optimized" and ("torch" in absent or absent == ["numba", "triton"]):
        backend.levels = ("plan", "index", "allocate")
        return Candidate(backend, arguments, missing_packages=tuple(absent))
    return Candidate(backend, arguments, slow=name.startswith("optimized:interpreter"))


def with_every_path(name: str) -> tuple[list[str], list[str]]:
    """The names that `name` stands for in the suite, and why other paths are left out."""
    if name != "optimized":
        return [name], []
    paths = available_paths()
    names = [f"optimized:{path}" for path, obstacle in paths.items() if obstacle is None]
    skipped = [f"optimized:{path}: {obstacle}" for path, obstacle in paths.items() if obstacle]
    return names or [name], skipped


def _backend(name: str) -> object:
    if name == "reference":
        return REFERENCE
    if name == "optimized" or name in _PATHS:
        return OptimizedBackend(_PATHS.get(name))
    if name in _ROUNDING:
        return OptimizedBackend(_ROUNDING[name], precision="cache")
    try:
        with naming_missing_packages():
            backend = _plug_in(name)()
    except MultikvError:
        raise
    except (Exception, SystemExit) as error:
        words = f"{type(error).__name__}: {error}"
        blame_machine(words)
        cause = f"{name!r} cannot be loaded: {words}{_place(error)}"
        raise BadInput(cause, "--backend") from None
    methods = [*METHODS.values(), "scheduler", "sequences"]
    if not any(hasattr(backend, method) for method in methods):
        cause = f"{name!r} has none of the methods {', '.join(methods)}"
        raise BadInput(cause, "--backend")
    return backend


def _place(error: BaseException) -> str:
    """The last line that ran of the first file that is not ours: the plug-in's module."""
    machinery = ("<", __file__, os.path.dirname(importlib.__file__))
    frames = [f for f in extract_tb(error.__traceback__) if not f.filename.startswith(machinery)]
    lines = [frame.lineno for frame in frames if frame.filename == frames[0].filename]
    return f", at {frames[0].filename}:{lines[-1]}" if lines else ""


def _plug_in(name: str) -> Any:
    module, colon, attribute = _BUILT_IN.get(name, name).partition(":")
    if module == "fault":
        return partial(import_module("multikv_conformance.faults").faulty_backend, attribute)
    if colon:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        return getattr(import_module(module), attribute)
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        known = ["reference", "optimized", *_BUILT_IN, *sorted(installed.names)]
        cause = f"{name!r} is not {', '.join(known)} or module:Class{suggestion(name, known)}"
        raise BadInput(cause, "--backend")
    return installed[name].load()
