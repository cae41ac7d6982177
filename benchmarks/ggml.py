"""llama.cpp's CPU operations on torch's tensors, from a build that is optimized for this CPU.

The suite's own build of llama.cpp is not optimized, so it is no peer.
"""

import ctypes
import hashlib
import os
import subprocess
from ctypes import c_bool, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import ClassVar
from weakref import finalize

import torch
from torch import Tensor

from benchmarks.timing import Skipped
from multikv_contract import BadInput

_TYPES = {torch.float32: 0, torch.float16: 1}
_OPTIONS = (
    *("CMAKE_BUILD_TYPE=Release", "GGML_NATIVE=ON", "BUILD_SHARED_LIBS=ON", "GGML_CCACHE=OFF"),
    *(f"LLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "APP")),
)


class _Arena(ctypes.Structure):
    _fields_: ClassVar = [("size", c_size_t), ("address", c_void_p), ("no_data", c_bool)]


def _build() -> Path:
    from multikv_conformance.backends.llama_cpp.build import cache_folder, find_source
    from multikv_optimized.kernels.cpu.vectors import FEATURES

    source = find_source()
    digest = hashlib.sha256(f"{source} {sorted(FEATURES)}".encode()).hexdigest()
    folder = cache_folder() / f"native-{digest[:12]}"
    configure = [f"-S{source}", f"-B{folder}", *(f"-D{option}" for option in _OPTIONS)]
    make = ["--build", str(folder), "--target", "ggml-cpu", f"-j{torch.get_num_threads()}"]
    env = os.environ | {"GIT_CEILING_DIRECTORIES": str(source.parent)}
    for arguments in configure, make:
        done = subprocess.run(["cmake", *arguments], env=env, capture_output=True, text=True)
        if done.returncode:
            said = " ".join(done.stderr.split())[:300]
            raise BadInput(f"cannot be built by CMake: {said}", file=str(source))
    return folder / "bin" / "libggml-cpu.so"


@cache
def _library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(_build()))
    loaded.ggml_cpu_init()
    return loaded


@cache
def absence() -> str | None:
    """Builds what is out of date, and gives the reason if there is no library."""
    from multikv_conformance.machine import MachineError

    try:
        _library()
    except (BadInput, MachineError, OSError) as error:
        return str(error)
    return None


def report_absence() -> None:
    """Ends a group, some of whose lines may have been left out."""
    if reason := absence():
        raise Skipped(f"only the lines beside llama.cpp: {reason}")


def _call(name: str, *arguments: object) -> c_void_p:
    function = _library()[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


class Operation:
    """A graph of one `ggml_<name>`, on one copy of each tensor and as many threads as torch has.

    ggml counts dimensions from torch's last to its first.
    """

    def __init__(self, name: str, *arguments: object) -> None:
        arena, made = _call("init", _Arena(1 << 20, None, True)), {}
        tensors = {id(given): given for given in arguments if isinstance(given, Tensor)}
        for key, given in tensors.items():
            shape = (c_int64 * given.ndim)(*reversed(given.shape))
            made[key] = _call("new_tensor", arena, _TYPES[given.dtype], given.ndim, shape)
        self._result = _call(name, arena, *(made.get(id(given), given) for given in arguments))
        self._graph, self._cpu = _call("new_graph", arena), _call("backend_cpu_init")
        _call("build_forward_expand", self._graph, self._result)
        _call("backend_cpu_set_n_threads", self._cpu, torch.get_num_threads())
        memory = _call("backend_alloc_ctx_tensors", arena, self._cpu)
        if not memory:
            raise MemoryError(f"ggml_{name}")
        finalize(self, _call, "free", arena)
        finalize(self, _call, "backend_free", self._cpu)
        finalize(self, _call, "backend_buffer_free", memory)
        for key, given in tensors.items():
            source = given.contiguous()
            ctypes.memmove(_call("get_data", made[key]), source.data_ptr(), source.nbytes)

    def __call__(self) -> None:
        _call("backend_graph_compute", self._cpu, self._graph)

    def result(self, like: Tensor) -> Tensor:
        """Runs it, and gives the first numbers of its result."""
        self()
        out = torch.empty(like.shape)
        ctypes.memmove(out.data_ptr(), _call("get_data", self._result), out.nbytes)
        return out
