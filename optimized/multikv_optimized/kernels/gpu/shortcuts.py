"""Short cuts through Triton's interpreter, which spends little of its time on a tile's numbers."""

from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from multikv_optimized.kernels.gpu.repeats import repeated

Change = tuple[Any, str, Any]
_builder, _Handle = interpreter.interpreter_builder, interpreter.TensorHandle
_new_tensor, _new_block = tl.tensor.__init__, tl.block_type.__init__
_load = interpreter.InterpreterBuilder.create_masked_load
_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"
_ELEMENTWISE = {
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r")),
    *("__neg__", "__invert__", "to", "where", "minimum", "maximum", "exp", "abs", "div_rn"),
    *("fma", "exp2", "log", "log2", "sqrt", "rsqrt"),
}
_REPEATED = {
    *_ELEMENTWISE,
    *("__getitem__", "load", "store", "arange", "full", "trans", "dot", "join", "reshape"),
}
_PLAIN = {"int32", "int64", "fp32"}
_MANY_LANES = 512
_BOOL = np.dtype(bool)
_tensors: dict[str, dict[str, Any]] = {}
_blocks: dict[tuple[Any, ...], dict[str, Any]] = {}


def shortcuts(changes: list[Change]) -> list[Change]:
    """To make after the `changes` that give the language its interpreter."""
    latest = {(owner, name): value for owner, name, value in changes}
    return [
        *(
            (owner, name, repeated(builtin, elementwise=name in _ELEMENTWISE))
            for (owner, name), builtin in latest.items()
            if name in _REPEATED and owner in (tl, tl.core, tl.math, tl.tensor)
        ),
        (tl.tensor, "__init__", _tensor),
        (tl.block_type, "__init__", _block),
        (_builder, "binary_op", _binary(latest[_builder, "binary_op"])),
        (_builder, "create_addptr", _moved),
        (_builder, "create_load", _load_all),
        (_builder, "create_splat", lambda kind, handle: _spread(handle, kind.shape)),
        (_builder, "create_broadcast", _spread),
        (_builder, "create_expand_dims", _with_axis),
    ]


def load(pointers: Any, mask: Any, other: Any, *rest: Any, **named: Any) -> Any:
    """Triton's own visits every lane, and most lanes of a wide tile are masked."""
    live = mask.data.astype(bool, copy=False)
    if other is None:
        dtype = pointers.get_element_ty()
        other = _handle(np.zeros(live.shape, interpreter._get_np_dtype(dtype)), dtype)
    if live.size < _MANY_LANES:
        return _load(_builder, pointers, mask, other, *rest, **named)
    own = (_handle(one.data[live], one.dtype) for one in (pointers, mask, other))
    found = _load(_builder, *own, *rest, **named)
    data = other.data.astype(found.data.dtype)
    data[live] = found.data
    return _handle(data, found.dtype)


def _load_all(pointers: Any, *rest: Any) -> Any:
    return _builder.create_masked_load(pointers, _every_lane(pointers.data.shape), None, *rest)


@cache
def _every_lane(shape: tuple[int, ...]) -> Any:
    return _handle(np.ones(shape, bool), tl.int1)


def _tensor(self: Any, handle: Any, type: Any) -> None:
    if type.name not in _tensors:
        _new_tensor(self, handle, type)
        _tensors[type.name] = vars(self) | {"handle": None}
    vars(self).update(_tensors[type.name], handle=handle, type=type, dtype=type.scalar)


def _block(self: Any, element_ty: Any, shape: Any) -> None:
    key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
    if not all(type(size) is int for size in key[1:]):
        _new_block(self, element_ty, shape)
        return
    if key not in _blocks:
        _new_block(self, element_ty, shape)
        _blocks[key] = vars(self).copy()
    vars(self).update(_blocks[key], element_ty=element_ty)


def _handle(data: Any, dtype: Any) -> Any:
    handle = object.__new__(_Handle)
    handle.data, handle.dtype, handle.attr = data, dtype, {}
    return handle


def _binary(slow: Any) -> Any:
    def binary(left: Any, right: Any, operation: Any) -> Any:
        is_plain = left.dtype.name in _PLAIN or operation is np.bitwise_and
        if not is_plain or left.data.dtype is not right.data.dtype:
            return slow(left, right, operation)
        data = operation(left.data, right.data)
        return _handle(data, tl.int1 if data.dtype is _BOOL else left.dtype)

    return binary


def _moved(pointers: Any, offsets: Any) -> Any:
    steps = offsets.data.astype(np.uint64)
    steps *= max(1, pointers.dtype.element_ty.primitive_bitwidth // 8)
    return _handle(pointers.data + steps, pointers.dtype)


def _spread(handle: Any, shape: Any) -> Any:
    sizes = [getattr(size, "value", size) for size in getattr(shape, "values", shape)]
    data = np.empty(sizes, handle.data.dtype)
    data[...] = handle.data
    return _handle(data, handle.dtype)


def _with_axis(handle: Any, axis: int) -> Any:
    shape = handle.data.shape
    return _handle(handle.data.reshape(*shape[:axis], 1, *shape[axis:]), handle.dtype)
