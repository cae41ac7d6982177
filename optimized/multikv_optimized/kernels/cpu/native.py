"""Compiling kernels, keeping their code between runs, and running them on torch's threads.

A *kernel* takes a record of arguments, its worker's number and the number of workers. A *routine*
takes integers, and kernels call it by address: that is how one compiled kernel serves every dtype.
Nothing is compiled before its first use. Routines are small, so only kernels are kept.
"""

# numba's type stubs are incomplete.
# mypy: disable-error-code="no-untyped-call, attr-defined, call-overload, arg-type"

import ctypes
import hashlib
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, get_type_hints

import numba
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from multikv_optimized.kernels.cpu.vectors import LONG, POINTERS, call

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_WORTH_THREADS = 1 << 17
"""Multiplications, or bytes moved, below which waking another thread costs more than it saves."""


@cache
def cache_folder() -> Path | None:
    """Where compiled code is kept, or None if nothing can be written there.

    numba notices a change only in a function's own file, so the folder's name covers them all.
    """
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = Path(config.CACHE_DIR or home) / "multikv" / f"numba-{digest.hexdigest()[:16]}"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


@contextmanager
def _caching() -> Iterator[bool]:
    folder, before = cache_folder(), config.CACHE_DIR
    config.CACHE_DIR = str(folder or before)
    try:
        yield folder is not None
    finally:
        config.CACHE_DIR = before


_compiled: list[object] = []


def _compile(function: Callable[..., None], *arguments: object) -> int:
    with _caching() as cached:
        # The folder's name does not cover a kernel from another package.
        cached &= function.__module__.startswith(__package__)
        code = numba.cfunc(types.void(*arguments), cache=cached, **_OPTIONS)(function)
    _compiled.append(code)
    return int(code.address)


def routine(emit: Callable[..., None], name: str, arity: int) -> int:
    """Compiles a function that emits LLVM for `arity` integers, and gives its address."""
    module = ir.Module(name)
    signature = ir.FunctionType(ir.VoidType(), [LONG] * arity)
    function = ir.Function(module, signature, f"multikv_{name}".replace(".", "_"))
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, *function.args)
    builder.ret_void()
    with global_compiler_lock:
        codegen = cpu_target.target_context.codegen()
        module.triple, module.data_layout = binding.get_process_triple(), str(codegen.target_data)
        library = codegen.create_library(name)
        library.add_ir_module(module)
        _compiled.append(library)
        return int(library.get_pointer_to_function(function.name))


def inline(function: Callable[..., Any]) -> Any:
    """A part of a kernel."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(forceinline=True, **wrappers, **_OPTIONS)(function)


def _record_type(record: Any) -> tuple[Any, str]:
    """numba's type for a NamedTuple, and its layout for `struct`."""
    members, layout = [], ""
    for kind in get_type_hints(record).values():
        if hasattr(kind, "_fields"):
            member, code = _record_type(kind)
        elif kind is float:
            member, code = types.float64, "d"
        else:
            member, code = POINTERS.get(kind, types.int64), "q"
        members.append(member)
        layout += code
    return types.BaseTuple.from_types(members, record), layout


class Kernel:
    """A function `(record, worker, workers)`, where `record[0]` is a NamedTuple of arguments."""

    def __init__(self, function: Callable[..., None], record: type) -> None:
        self._function = function
        self._type, layout = _record_type(record)
        self._pack = struct.Struct(layout).pack

    @cached_property
    def _address(self) -> int:
        return _compile(self._function, types.CPointer(self._type), types.int64, types.int64)

    @cached_property
    def _call(self) -> Callable[[bytes, int, int], None]:
        return ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)(
            self._address
        )

    def __call__(self, workers: int, *fields: float) -> None:
        """Runs the kernel on the record's fields, in order, with nested records spread out."""
        record = self._pack(*fields)
        if workers == 1:
            self._call(record, 0, 1)
        else:
            _team()(self._address, ctypes.cast(record, ctypes.c_void_p).value, workers)


def kernel(record: type) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, record)


def workers_for(work: int) -> int:
    """How many threads to use for this many multiplications or bytes: at most torch's."""
    if work < 2 * _WORTH_THREADS:
        return 1
    return min(torch.get_num_threads(), int(config.NUMBA_NUM_THREADS), work // _WORTH_THREADS)


def _run_workers(address: int, record: int, workers: int) -> None:
    for worker in numba.prange(workers):
        call(address, record, worker, workers)


@cache
def _team() -> Any:
    # Starting numba's threads resets OpenMP's thread count, which torch shares.
    threads = torch.get_num_threads()
    with _caching() as cached:
        signature = types.void(types.int64, types.int64, types.int64)
        team = numba.njit(signature, parallel=True, nogil=True, cache=cached)(_run_workers)
    numba.set_num_threads(min(threads, config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)
    return team
