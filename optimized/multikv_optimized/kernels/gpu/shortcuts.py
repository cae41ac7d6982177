"""Short cuts through Triton's type checking, on which its interpreter spends most of its time.

They take only operands whose promotion is beyond doubt, and leave all others to Triton.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_builder = interpreter.interpreter_builder
_Handle = interpreter.TensorHandle
_new_tensor, _new_block = tl.tensor.__init__, tl.block_type.__init__
_NUMPY = {"int1": np.bool_, "int32": np.int32, "int64": np.int64, "fp32": np.float32}
# For each operator, the builder's method for signed integers, for float32, and for truth values.
_METHODS = {
    "add": ("create_add", "create_fadd", None),
    "sub": ("create_sub", "create_fsub", None),
    "mul": ("create_mul", "create_fmul", None),
    "floordiv": ("create_sdiv", None, None),
    "mod": ("create_srem", None, None),
    "and": ("create_and", None, "create_and"),
    "lt": ("create_icmpSLT", "create_fcmpOLT", None),
    "le": ("create_icmpSLE", "create_fcmpOLE", None),
    "gt": ("create_icmpSGT", "create_fcmpOGT", None),
    "ge": ("create_icmpSGE", "create_fcmpOGE", None),
    "eq": ("create_icmpEQ", "create_fcmpOEQ", None),
}
_tensors: dict[str, dict[str, Any]] = {}
_blocks: dict[tuple[Any, ...], dict[str, Any]] = {}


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


def _operand(other: Any, dtype: Any) -> Any:
    """The handle of a tensor; or of a Python number, if it takes on `dtype`."""
    if type(other) is tl.tensor:
        return other.handle
    number = other.value if type(other) is tl.constexpr else other
    if type(number) is int and abs(number) < 2**31:
        dtype = tl.int32 if dtype.is_ptr() else dtype
        if dtype.name in ("int32", "int64", "fp32"):
            return _Handle(np.array([number], _NUMPY[dtype.name]), dtype)
    if type(number) is float and dtype.name == "fp32" and 1e-30 < abs(number) < 1e30:
        return _Handle(np.array([number], np.float32), dtype)
    return None


def _operator(name: str, slow: Callable[..., Any], *, reflected: bool) -> Callable[..., Any]:
    integers, floats, truths = _METHODS[name]
    methods = {"int32": integers, "int64": integers, "fp32": floats, "int1": truths}

    def fast(self: Any, other: Any, *others: Any, **named: Any) -> Any:
        left, right, dtype = self.handle, _operand(other, self.dtype), self.dtype
        if right is None:
            return slow(self, other, *others, **named)
        its = other.dtype if type(other) is tl.tensor else right.dtype
        if {dtype.name, its.name} == {"int32", "int64"}:
            dtype = its = tl.int64
            left, right = (_Handle(one.data.astype(np.int64), dtype) for one in (left, right))
        if name == "add" and dtype.is_ptr() and its.name in ("int32", "int64"):
            handle = _builder.create_addptr(left, right)
        elif (method := methods.get(dtype.name)) and its.name == dtype.name:
            handle = getattr(_builder, method)(*((right, left) if reflected else (left, right)))
            dtype = handle.dtype
        else:
            return slow(self, other, *others, **named)
        is_block = self.type.is_block() or (type(other) is tl.tensor and other.type.is_block())
        return tl.tensor(handle, tl.block_type(dtype, [*handle.data.shape]) if is_block else dtype)

    return fast


def shortcuts(language: dict[str, Callable[..., Any]]) -> list[tuple[Any, str, Any]]:
    """`language` has the methods that the interpreter gives a tensor."""
    operators = [
        (tl.tensor, method, _operator(name, language[method], reflected=bool(side)))
        for name in _METHODS
        for side in ("", "r")
        if (method := f"__{side}{name}__") in language
    ]
    return [(tl.tensor, "__init__", _tensor), (tl.block_type, "__init__", _block), *operators]
