"""Corrections to Triton's interpreter, for any kernel that is launched inside `corrected()`.

Besides its arithmetic, it differs from a GPU in what a kernel is given. It ignores an argument's
annotation, leaves floats and loop variables as Python's numbers, hands a callable grid pointers,
and cannot call an alias such as `exp = tl.exp`. It cannot autotune, so the first configuration
runs. And much of its time goes to patching the language again at every call.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import autotuner, interpreter

from multikv_optimized.kernels.gpu.arithmetic import CORRECTIONS
from multikv_optimized.kernels.gpu.shortcuts import Change, shortcuts

Watcher = Callable[[str, dict[str, Any], dict[str, Any]], AbstractContextManager[object]]

# The last is entered around each launch, with the kernel's name, and with its arguments both as
# they were given and as the kernel sees them. If it gives True, the last program runs first.
watchers: list[Watcher] = [lambda *_: nullcontext()]
_builder = interpreter.interpreter_builder
_patch_language = interpreter._patch_lang
_numpy_dtype = interpreter._get_np_dtype
_numpy_dtypes: dict[str, Any] = {}
_ABSENT = object()


@contextmanager
def corrected() -> Iterator[None]:
    """Triton is as it was when the block ends. Blocks may nest."""
    with changed(
        [(interpreter.GridExecutor, "__call__", _launch), (autotuner.Autotuner, "_bench", _untimed)]
    ):
        yield


@contextmanager
def changed(changes: Iterable[Change]) -> Iterator[None]:
    """Sets attributes for a while. `mock.patch` is too slow for the hundreds of a launch."""
    before = []
    try:
        for owner, name, value in changes:
            before.append((owner, name, vars(owner).get(name, _ABSENT)))
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in reversed(before):
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


def _untimed(*_: object, **__: object) -> list[float]:
    return [0.0, 0.0, 0.0]


def _launch(executor: Any, *positional: Any, **named: Any) -> None:
    signature = _signature(executor.fn)
    bound = signature.bind(*positional, **{n: named[n] for n in named if n in signature.parameters})
    bound.apply_defaults()
    given = bound.arguments
    grid = executor.grid(given) if callable(executor.grid) else executor.grid
    grid = (*map(int, grid), 1, 1)[:3]
    _, on_host = executor._init_args_hst((), given)
    for hook in executor.pre_run_hooks:
        hook(**on_host)

    # As on a GPU, a masked lane may overflow or be NaN in silence.
    with ExitStack() as stack, np.errstate(all="ignore"):
        visit = _visitor(stack)
        options = replace(_builder.options, sanitize_overflow=False)
        own = [(interpreter, "_patch_lang", visit), (_builder, "options", options)]
        stack.enter_context(changed([*_language(), *own]))
        visit(executor.fn)
        seen = {
            name: value if name in executor.constexprs else _typed(value, signature, name)
            for name, value in on_host.items()
        }
        _builder.set_grid_dim(*grid)
        with watchers[-1](executor.fn.__name__, on_host, seen) as backwards:
            for program in product(*(range(size)[:: -1 if backwards else 1] for size in grid)):
                _builder.set_grid_idx(*program)
                executor.fn(**seen)
    executor._restore_args_dev((), (), given, on_host)


@cache
def _signature(function: Callable[..., None]) -> inspect.Signature:
    return inspect.signature(function)


def _typed(value: Any, signature: inspect.Signature, name: str) -> Any:
    if not isinstance(value, int | float):
        return interpreter._implicit_cvt(value)
    dtype = signature.parameters[name].annotation
    if isinstance(dtype, str):
        dtype = getattr(tl, dtype.rpartition(".")[2], None)
    if isinstance(value, bool):
        return _scalar(value, tl.int1)
    if isinstance(value, float):
        return _scalar(value, tl.float64 if dtype is tl.float64 else tl.float32)
    if isinstance(dtype, tl.dtype) and dtype.is_int():
        return _scalar(value, dtype)
    return _scalar(value, tl.uint64 if value >= 2**63 else _index_dtype(value))


def _scalar(value: float, dtype: Any) -> Any:
    number = np.array([value]).astype(_numpy_dtype_of(dtype))
    return tl.tensor(interpreter.TensorHandle(number, dtype), dtype)


def _index_dtype(*bounds: Any) -> Any:
    wide = (
        bound.dtype.primitive_bitwidth == 64
        if isinstance(bound, tl.tensor)
        else not -(2**31) <= bound < 2**31
        for bound in bounds
    )
    return tl.int64 if any(wide) else tl.int32


def _loop(arg1: Any, arg2: Any = None, step: Any = None, **_: object) -> Iterator[Any]:
    """The arguments are named as in `tl.range`."""
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    stride = 1 if step is None else step
    dtype = _index_dtype(start, end, stride)
    return (_scalar(index, dtype) for index in range(start, end, stride))


def _numpy_dtype_of(dtype: Any) -> Any:
    name = dtype.scalar.name
    if name not in _numpy_dtypes:
        _numpy_dtypes[name] = _numpy_dtype(dtype)
    return _numpy_dtypes[name]


@cache
def _language() -> list[Change]:
    """What the interpreter changes in `triton.language`, found once, and what we change then."""
    scopes = [_patch_language(function) for function in (_loop, tl.sum.fn)]
    places = {(owner, name): None for scope in scopes for owner, name, _ in scope._changes}
    changes = [(owner, name, vars(owner)[name]) for owner, name in places]
    for scope in reversed(scopes):
        scope.restore()
    changes += [
        *CORRECTIONS,
        (tl, "range", _loop),
        (tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item())),
        (interpreter, "_get_np_dtype", _numpy_dtype_of),
    ]
    latest = {(owner, name): value for owner, name, value in (*changes, *shortcuts(changes))}
    return [(*place, value) for place, value in latest.items()]


def _visitor(stack: ExitStack) -> Callable[[Any], None]:
    """Until `stack` closes, a visited function's module has the interpreter's builtins."""
    visited = set()

    def visit(function: Any) -> None:
        names = function.__globals__
        if id(names) in visited or names.get("__name__", "").startswith("triton."):
            return
        visited.add(id(names))
        aliases = {
            name: getattr(tl, value.__name__, None) or getattr(tl.math, value.__name__, value)
            for name, value in names.items()
            if inspect.isfunction(value) and tl.core.is_builtin(value)
        }
        stack.callback(names.update, {name: names[name] for name in aliases})
        names.update(aliases)
        if "range" not in names:
            names["range"] = _range
            stack.callback(names.pop, "range")

    return visit


def _range(*bounds: Any) -> Iterable[Any]:
    """A loop over plain numbers may be the host's, in a function that a kernel calls."""
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    in_kernel = caller is not None and "interpreter_semantic" in caller.f_code.co_names
    return _loop(*bounds) if in_kernel else range(*bounds)
