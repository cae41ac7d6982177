"""A GPU's arithmetic, for Triton's interpreter.

The interpreter computes with bfloat16 as if its bits were integers, truncates where a GPU rounds,
misreads fp8's NaN, and gives a comparison the dtype of its operands.
"""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_builder = interpreter.interpreter_builder
_Builder = interpreter.InterpreterBuilder
_Handle = interpreter.TensorHandle
_reduce_by_sum = interpreter.ReduceOps.sum
_EMULATED = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_FP8_VALUES = {
    name: torch.arange(256, dtype=torch.uint8).view(dtype).float().numpy()
    for name, dtype in _EMULATED.items()
    if dtype.itemsize == 1
}


def _widened(handle: Any) -> Any:
    name = handle.dtype.scalar.name
    if name not in _EMULATED:
        return handle
    if name in _FP8_VALUES:
        return _Handle(_FP8_VALUES[name][handle.data.view(np.uint8)], tl.float32)
    bits = handle.data.view(np.uint16).astype(np.uint32) << 16
    return _Handle(bits.view(np.float32), tl.float32)


def _cast(source: Any, target: Any) -> Any:
    source, dtype = _widened(source), _EMULATED.get(target.scalar.name)
    if dtype is None:
        return _Builder.cast_impl(_builder, source, target)
    numbers = torch.from_numpy(source.data.astype(np.float32))
    if dtype.itemsize == 1:  # a GPU saturates
        numbers = numbers.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    bits = numbers.to(dtype).view(torch.uint8 if dtype.itemsize == 1 else torch.uint16)
    return _Handle(bits.numpy(), target.scalar)


def _convert(source: Any, target: Any, rounding: Any) -> Any:
    names = {source.dtype.scalar.name, target.scalar.name}
    if getattr(rounding, "name", "") == "RTZ" or names - {"fp16", "fp32", "fp64", *_EMULATED}:
        return _Builder.create_fp_to_fp(_builder, source, target, rounding)
    return _cast(source, target)


def _binary(left: Any, right: Any, operation: Any) -> Any:
    result = _Builder.binary_op(_builder, _widened(left), _widened(right), operation)
    if result.data.dtype == np.bool_:
        result.dtype = tl.int1
    elif left.dtype.scalar.name in _EMULATED:
        return _cast(result, left.dtype)
    return result


def _through_float32(method: str, operands: int) -> Any:
    def computed(*arguments: Any) -> Any:
        wide = map(_widened, arguments[:operands])
        result = getattr(_Builder, method)(_builder, *wide, *arguments[operands:])
        dtype = arguments[0].dtype
        return _cast(result, dtype) if dtype.scalar.name in _EMULATED else result

    return computed


def _dot(left: Any, right: Any, *others: Any) -> Any:
    return _Builder.create_dot(_builder, _widened(left), _widened(right), *others)


def _bfloat16(value: float) -> Any:
    return _cast(_builder.get_fp32(value), tl.bfloat16)


def _sum(reduction: Any, numbers: Any) -> Any:
    if numbers.dtype.name not in _EMULATED:
        return _reduce_by_sum(reduction, numbers)
    return _reduce_by_sum(reduction, numbers.to(tl.float32)).to(numbers.dtype)


CORRECTIONS: list[tuple[Any, str, Any]] = [
    (_builder, "cast_impl", _cast),
    (_builder, "create_fp_to_fp", _convert),
    (_builder, "binary_op", _binary),
    (_builder, "unary_op", _through_float32("unary_op", 1)),
    (_builder, "create_fma", _through_float32("create_fma", 3)),
    (_builder, "create_clampf", _through_float32("create_clampf", 3)),
    (_builder, "create_dot", _dot),
    (_builder, "get_bf16", _bfloat16),
    (interpreter.ReduceOps, "sum", _sum),
]
