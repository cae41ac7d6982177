"""Corrections to Triton's interpreter, in force only while one of these kernels runs.

It truncates to bfloat16 where a GPU rounds, multiplies bfloat16 matrices as integers, and gives a
comparison of scalars the dtype of its operands. Triton 3.6 cannot take a loop's bound from a tensor
under numpy 2.4. And most of its time goes to patching the language again at every call, and to
overflow checks whose results it drops.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_builder = interpreter.interpreter_builder
_Builder = interpreter.InterpreterBuilder


def _widened(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    bits = handle.data.view(np.uint16).astype(np.uint32) << 16
    return interpreter.TensorHandle(bits.view(np.float32), tl.float32)


def _cast(source: Any, target: Any) -> Any:
    source = _widened(source)
    if target.scalar != tl.bfloat16:
        return _Builder.cast_impl(_builder, source, target)
    rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot(left: Any, right: Any, *others: Any) -> Any:
    return _Builder.create_dot(_builder, _widened(left), _widened(right), *others)


def _splat(target: Any, scalar: Any) -> Any:
    if scalar.data.dtype == np.bool_:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return _Builder.create_splat(_builder, target, scalar)


@cache
def _patch_language() -> None:
    """Once is enough: in this process Triton never compiles."""
    for function in _widened, tl.sum.fn:
        interpreter._patch_lang(function)
    tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())


@contextmanager
def corrected() -> Iterator[None]:
    _patch_language()
    patch, options = interpreter._patch_lang, _builder.options
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    _builder.options = replace(options, sanitize_overflow=False)
    _builder.cast_impl, _builder.create_dot, _builder.create_splat = _cast, _dot, _splat
    try:
        # As on a GPU, a masked lane may overflow or be NaN in silence.
        with np.errstate(all="ignore"):
            yield
    finally:
        interpreter._patch_lang, _builder.options = patch, options
        del _builder.cast_impl, _builder.create_dot, _builder.create_splat
