"""Routines that convert numbers between a page's dtype and the arithmetic's."""

from collections.abc import Callable
from functools import cache

import torch
from llvmlite import ir
from numba.core import cgutils

from multikv_optimized.kernels.cpu.native import routine
from multikv_optimized.kernels.cpu.vectors import (
    FEATURES,
    FLOAT,
    INT,
    LANES,
    LONG,
    Builder,
    Value,
    call_llvm,
    copy_bytes,
    filled,
    offset_by,
    read_at,
    write_at,
)
from multikv_optimized.kernels.floats import LAYOUTS

HALF_GAINS = (
    {torch.float16: 1.0, torch.float8_e5m2: 1.0, torch.float8_e4m3fn: 256.0}
    if "+f16c" in FEATURES
    else {}
)
"""Each number of these dtypes is a float16 times a gain, and this CPU widens a float16 at once."""


def stored(dtype: torch.dtype, lanes: int) -> Value:
    """The LLVM type of this many numbers as a page holds them."""
    return ir.VectorType(FLOAT if dtype == torch.float32 else ir.IntType(8 * dtype.itemsize), lanes)


def decode(builder: Builder, bits: Value, dtype: torch.dtype) -> Value:
    """Emits the conversion of a vector from `dtype` to float32."""
    lanes = bits.type.count
    singles, words = ir.VectorType(FLOAT, lanes), ir.VectorType(INT, lanes)
    if dtype == torch.float32:
        return bits
    if not dtype.is_floating_point:
        return (builder.sitofp if dtype.is_signed else builder.uitofp)(bits, singles)
    if dtype == torch.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(bits, words), filled(words, 16)), singles)
    if dtype in HALF_GAINS:
        halves = builder.bitcast(
            _to_half(builder, bits, dtype), ir.VectorType(ir.HalfType(), lanes)
        )
        result, gain = builder.fpext(halves, singles), HALF_GAINS[dtype]
        return result if gain == 1 else builder.fmul(result, filled(singles, gain))

    mantissa, bias, _, special = LAYOUTS[dtype]
    sign_bit = 8 * dtype.itemsize - 1
    word = builder.zext(bits, words)
    magnitude = builder.and_(word, filled(words, (1 << sign_bit) - 1))
    aligned = builder.shl(magnitude, filled(words, 23 - mantissa))
    normal = builder.add(aligned, filled(words, (127 - bias) << 23))
    unit = filled(singles, 2.0 ** (1 - bias - mantissa))
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, singles), unit), words)
    is_subnormal = builder.icmp_signed("<", magnitude, filled(words, 1 << mantissa))
    is_special = builder.icmp_signed(">=", magnitude, filled(words, special))
    result = builder.select(is_subnormal, subnormal, normal)
    result = builder.select(is_special, builder.or_(aligned, filled(words, 0x7F800000)), result)
    sign = builder.shl(builder.xor(word, magnitude), filled(words, 31 - sign_bit))
    return builder.bitcast(builder.or_(result, sign), singles)


def _to_half(builder: Builder, bits: Value, dtype: torch.dtype) -> Value:
    shorts = stored(torch.float16, bits.type.count)
    if dtype == torch.float16:
        return bits
    if dtype == torch.float8_e5m2:
        return builder.shl(builder.zext(bits, shorts), filled(shorts, 8))
    # Sign extension leaves the sign in the top two bits. Adding 1 to the magnitude flips the
    # second only for a NaN, which is when the float16's exponent must be all ones.
    bits = builder.shl(builder.sext(bits, shorts), filled(shorts, 7))
    flip = builder.and_(builder.add(bits, filled(shorts, 0x80)), filled(shorts, 0x4000))
    return builder.xor(bits, flip)


def encode(builder: Builder, numbers: Value, dtype: torch.dtype) -> Value:
    """Emits the conversion of a vector from float32 to `dtype`: to nearest, and a tie to even."""
    singles, lanes = numbers.type, numbers.type.count
    words = ir.VectorType(INT, lanes)
    if not dtype.is_floating_point:
        whole = builder.fptosi(numbers, ir.VectorType(LONG if dtype.itemsize == 8 else INT, lanes))
        return builder.trunc(whole, stored(dtype, lanes))

    mantissa, bias, overflow, _ = LAYOUTS[dtype]
    dropped, sign_bit = 23 - mantissa, 8 * dtype.itemsize - 1
    word = builder.bitcast(numbers, words)
    is_nan = builder.fcmp_unordered("uno", numbers, numbers)
    nan = filled(words, (1 << sign_bit) - 1)

    def rounded(word: Value) -> Value:
        odd = builder.and_(builder.lshr(word, filled(words, dropped)), filled(words, 1))
        nudge = filled(words, (1 << (dropped - 1)) - 1 - ((127 - bias) << 23))
        return builder.lshr(builder.add(builder.add(word, nudge), odd), filled(words, dropped))

    if dtype == torch.bfloat16:
        return builder.trunc(builder.select(is_nan, nan, rounded(word)), stored(dtype, lanes))
    magnitude = builder.and_(word, filled(words, 0x7FFFFFFF))
    normal = call_llvm(builder, "umin", rounded(magnitude), filled(words, overflow))
    # Adding a number whose last place is the dtype's smallest makes the CPU do the rounding.
    rounder = filled(words, (128 - bias + dropped) << 23)
    total = builder.fadd(builder.bitcast(magnitude, singles), builder.bitcast(rounder, singles))
    subnormal = builder.sub(builder.bitcast(total, words), rounder)
    is_subnormal = builder.icmp_signed("<", magnitude, filled(words, (128 - bias) << 23))
    result = builder.select(is_nan, nan, builder.select(is_subnormal, subnormal, normal))
    sign = builder.lshr(builder.xor(word, magnitude), filled(words, 31 - sign_bit))
    return builder.trunc(builder.or_(result, sign), stored(dtype, lanes))


def _conversion(source: torch.dtype, target: torch.dtype) -> Callable[[Builder, Value], Value]:
    if target == torch.float32:
        return lambda builder, bits: decode(builder, bits, source)
    if source.itemsize == 1 and target == torch.float16:
        return lambda builder, bits: _to_half(builder, bits, source)
    if source == torch.float32:
        return lambda builder, numbers: encode(builder, numbers, target)
    name = "trunc" if source == torch.int64 else "sext" if source.is_signed else "zext"
    return lambda builder, bits: getattr(builder, name)(bits, stored(target, bits.type.count))


@cache
def converter(source: torch.dtype, target: torch.dtype) -> int:
    """A routine `(target, source, count)`. Unless they are equal, one dtype is float32 or int64.

    It also takes fp8 to float16, and then leaves out the gain.
    """

    def emit(builder: Builder, to: Value, start: Value, count: Value) -> None:
        if source == target:  # memcpy can fill a long row's lines without reading them first
            copy_bytes(builder, to, start, builder.mul(count, LONG(source.itemsize)))
            return
        wide = 2 * LANES
        whole = builder.and_(count, LONG(-wide))
        for lanes, first, last in (wide, LONG(0), whole), (1, whole, count):
            with cgutils.for_range_slice(builder, first, last, LONG(lanes)) as (index, _):
                place = offset_by(builder, start, index, source.itemsize)
                numbers = read_at(builder, place, stored(source, lanes))
                place = offset_by(builder, to, index, target.itemsize)
                write_at(builder, place, _conversion(source, target)(builder, numbers))

    return routine(emit, f"convert_{source}_{target}", 3)
