"""Converting and multiplying a page's numbers.

sm_80 has no fp8, so a kernel gets fp8 pages as bytes, and `FP8` says what they hold: the bits of
the mantissa, or 0 for any other dtype.
"""

import triton.language as tl

from multikv_optimized.kernels.gpu.runtime import INTERPRETED, inline

LOWEST = tl.constexpr(-3.4028234663852886e38)
_COMPILED = tl.constexpr(not INTERPRETED)


@inline
def decode(stored: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Numbers that `.to` can convert: fp8 becomes float16, and the rest stay as they are."""
    if FP8 == 2:
        stored = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif FP8 == 3:
        # Sign extension leaves the sign in the top two bits. Adding 1 to the magnitude flips the
        # second only for a NaN, which is when the float16's exponent must be all ones.
        bits = stored.to(tl.int8, bitcast=True).to(tl.int16) << 7
        stored = (bits ^ ((bits + 0x80) & 0x4000)).to(tl.float16, bitcast=True) * 256.0
    return stored


@inline
def encode(
    numbers: tl.tensor, target: tl.tensor, FP8: tl.constexpr, OVERFLOW: tl.constexpr
) -> tl.tensor:
    """Rounds as torch does, for storing through the pointer `target`."""
    if FP8 != 0 and numbers.dtype == tl.float32:
        DROPPED: tl.constexpr = 23 - FP8
        BIAS: tl.constexpr = 7 if FP8 == 3 else 15
        NUDGE: tl.constexpr = (1 << (DROPPED - 1)) - 1 - ((127 - BIAS) << 23)
        word = numbers.to(tl.int32, bitcast=True)
        magnitude = word & 0x7FFFFFFF
        normal = tl.minimum((magnitude + NUDGE + ((magnitude >> DROPPED) & 1)) >> DROPPED, OVERFLOW)
        # Adding a number whose last place is the dtype's smallest makes the GPU do the rounding.
        rounder = tl.abs(numbers) + 2.0 ** (1 - BIAS + DROPPED)
        subnormal = rounder.to(tl.int32, bitcast=True) & 0xFF
        code = tl.where(magnitude < ((128 - BIAS) << 23), subnormal, normal)
        numbers = tl.where(magnitude > 0x7F800000, 0x7F, code) | ((word >> 24) & 0x80)
    elif numbers.dtype == tl.float32 and target.dtype.element_ty.primitive_bitwidth == 8:
        numbers = numbers.to(tl.int32)
    return numbers.to(target.dtype.element_ty)


@inline
def operand(stored: tl.tensor, FP8: tl.constexpr, DOT: tl.constexpr) -> tl.tensor:
    """A page's numbers in the dtype `DOT`, which holds them exactly."""
    if stored.dtype != DOT:
        stored = decode(stored, FP8).to(tl.float32).to(DOT)
    return stored


@inline
def anchored(numbers: tl.tensor) -> tl.tensor:
    """The same 16-bit numbers, through an instruction that the compiler may not move or repeat.

    Bytes that feed two products are otherwise widened twice, in each product's layout, and Triton
    does not pipeline a load that is wanted in two layouts.
    """
    if _COMPILED:
        numbers = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [numbers], numbers.dtype, is_pure=False, pack=2
        )
    return numbers


@inline
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    """total + left @ right, in float32.

    A 16-bit `left` goes to the tensor cores, with `right` as a sum of `TERMS` numbers of that
    dtype. Three terms of bfloat16 hold a float32 exactly.
    """
    if left.dtype == tl.float32:
        total = tl.dot(left, right.to(tl.float32), total, input_precision="ieee")
    else:
        for number in tl.static_range(TERMS):
            term = right.to(left.dtype)
            total = tl.dot(left, term, total)
            if number + 1 < TERMS:
                right = right.to(tl.float32) - term.to(tl.float32)
    return total


@inline
def share(
    begin: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One split's rows. The splits' numbers of tiles differ by one at most."""
    tiles = (end - begin + (ROWS - 1)) // ROWS
    each, over = tiles // splits, tiles % splits
    begin += (split * each + tl.minimum(split, over)) * ROWS
    return begin, tl.minimum(end, begin + tl.where(split < over, each + 1, each) * ROWS)


@inline
def row_offsets(
    table: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    block_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Where rows start, through one request's table: in 64 bits, as a pool may be any size."""
    blocks = tl.load(table + rows // BLOCK_ROWS, mask=live, other=0)
    return blocks.to(tl.int64) * block_stride + (rows % BLOCK_ROWS).to(tl.int64) * ROW_STRIDE
