"""Explicit vectors of float32, and raw pointers, for numba.

Each instruction is written as a function of an LLVM builder. A kernel calls it without the builder.
"""

# numba's type stubs are incomplete.
# mypy: disable-error-code="no-untyped-call, call-arg, attr-defined"

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NewType, TypeAlias

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

Builder: TypeAlias = Any
Value: TypeAlias = Any
Vector: TypeAlias = Any

Floats = NewType("Floats", int)
Ints = NewType("Ints", int)
Longs = NewType("Longs", int)


def _features() -> str:
    if config.CPU_FEATURES is not None:
        return str(config.CPU_FEATURES)
    return str(binding.get_host_cpu_features().flatten()) if config.ENABLE_AVX else ""


FEATURES = frozenset(_features().split(","))
LANES = 16 if "+avx512f" in FEATURES else 8
PAIRS = "+avx512bf16" in FEATURES
"""Whether the CPU has `multiply_add_pairs`."""
QUAD = 4
"""Queries are taken four at a time: in a vector of scores, lane i belongs to query i % QUAD."""

FLOAT, INT, LONG, BYTE = ir.FloatType(), ir.IntType(32), ir.IntType(64), ir.IntType(8)
VECTOR = ir.VectorType(FLOAT, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: object) -> None:
        super().__init__(manager, numba_type, VECTOR)


vector = _VectorType()
long, single, void = types.int64, types.float32, types.void
POINTERS = {
    Floats: types.CPointer(single),
    Ints: types.CPointer(types.int32),
    Longs: types.CPointer(long),
}
_floats = POINTERS[Floats]


def instruction(*signatures: Any) -> Callable[[Callable[..., Value]], Any]:
    """Makes a function that emits LLVM callable from numba, inline."""

    def define(emit: Callable[..., Value]) -> Any:
        def lower(context: Any, builder: Builder, _: object, arguments: Sequence[Value]) -> Value:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if result is None else result

        members = {"key": emit, "cases": list(signatures)}
        infer_global(emit, types.Function(type(emit.__name__, (ConcreteTemplate,), members)))
        for signature in signatures:
            lower_builtin(emit, *signature.args)(lower)
        return emit

    return define


def call_llvm(builder: Builder, name: str, *arguments: Value) -> Value:
    """An LLVM intrinsic over vectors whose result has the type of its first argument."""
    kind = arguments[0].type
    element = "f32" if kind.element == FLOAT else str(kind.element)
    signature = ir.FunctionType(kind, [argument.type for argument in arguments])
    full_name = f"llvm.{name}.v{kind.count}{element}"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, full_name), arguments
    )


def filled(kind: Value, number: float) -> Value:
    return ir.Constant(kind, [number] * kind.count)


def shuffle(builder: Builder, first: Value, second: Value, lanes: Sequence[int]) -> Value:
    mask = ir.Constant(ir.VectorType(INT, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second, mask)


def read_at(builder: Builder, address: Value, kind: Value) -> Value:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1, typ=kind)


def write_at(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def offset_by(builder: Builder, address: Value, index: Value | int, size: int) -> Value:
    index = LONG(index) if isinstance(index, int) else index
    return builder.add(address, builder.mul(index, LONG(size)))


@contextmanager
def loop(builder: Builder, start: Value, stop: Value, step: int) -> Iterator[Value]:
    with cgutils.for_range_slice(builder, start, stop, LONG(step)) as (index, _):
        yield index


def variables(builder: Builder, values: Sequence[Value]) -> list[Value]:
    """A variable that starts at each value."""
    made = [cgutils.alloca_once(builder, value.type) for value in values]
    for variable, value in zip(made, values, strict=True):
        builder.store(value, variable)
    return made


@instruction(_floats(long))
def floats(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, FLOAT.as_pointer())


@instruction(POINTERS[Ints](long))
def ints(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, INT.as_pointer())


@instruction(POINTERS[Longs](long))
def longs(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, LONG.as_pointer())


@instruction(*(long(pointer, long) for pointer in POINTERS.values()))
def address_of(builder: Builder, pointer: Value, index: Value) -> Value:
    return builder.ptrtoint(builder.gep(pointer, [index]), LONG)


@instruction(vector(_floats, long))
def load(builder: Builder, pointer: Value, index: Value) -> Value:
    return read_at(builder, address_of(builder, pointer, index), VECTOR)


@instruction(void(_floats, long, vector))
def store(builder: Builder, pointer: Value, index: Value, value: Value) -> None:
    write_at(builder, address_of(builder, pointer, index), value)


@instruction(void(long, long, long))
def copy_bytes(builder: Builder, target: Value, source: Value, count: Value) -> None:
    pointers = (builder.inttoptr(address, BYTE.as_pointer()) for address in (target, source))
    cgutils.raw_memcpy(builder, *pointers, count, 1)


@instruction(void(long, long))
def clear_bytes(builder: Builder, target: Value, count: Value) -> None:
    cgutils.memset(builder, builder.inttoptr(target, BYTE.as_pointer()), count, 0)


def prefetch(builder: Builder, address: Value) -> None:
    """Asks for a line to be brought into the second-level cache. No address is wrong."""
    signature = ir.FunctionType(ir.VoidType(), [BYTE.as_pointer(), INT, INT, INT])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, BYTE.as_pointer()), INT(0), INT(2), INT(1)])


@instruction(*(void(*[long] * count) for count in range(3, 12)))
def call(builder: Builder, routine: Value, *arguments: Value) -> None:
    """Calls the routine at an address."""
    signature = ir.FunctionType(ir.VoidType(), [LONG] * len(arguments))
    builder.call(builder.inttoptr(routine, signature.as_pointer()), arguments)


@instruction(long(long, long))
def round_up(builder: Builder, number: Value, unit: Value) -> Value:
    above = builder.add(number, builder.sub(unit, LONG(1)))
    return builder.sub(above, builder.urem(above, unit))


@instruction(vector(single))
def splat(builder: Builder, number: Value) -> Value:
    one = builder.insert_element(ir.Constant(VECTOR, ir.Undefined), number, INT(0))
    return shuffle(builder, one, one, [0] * LANES)


def spread(builder: Builder, start: Value, index: int) -> Value:
    return splat(builder, read_at(builder, offset_by(builder, start, index, 4), FLOAT))


@instruction(vector(_floats, long))
def load_quad(builder: Builder, pointer: Value, index: Value) -> Value:
    """QUAD numbers, repeated across a vector."""
    quad = read_at(builder, address_of(builder, pointer, index), ir.VectorType(FLOAT, QUAD))
    return shuffle(builder, quad, quad, [lane % QUAD for lane in range(LANES)])


@instruction(single(vector))
def first_lane(builder: Builder, value: Value) -> Value:
    return builder.extract_element(value, INT(0))


@instruction(vector(vector, vector))
def add(builder: Builder, left: Value, right: Value) -> Value:
    return builder.fadd(left, right)


@instruction(vector(vector, vector))
def subtract(builder: Builder, left: Value, right: Value) -> Value:
    return builder.fsub(left, right)


@instruction(vector(vector, vector))
def multiply(builder: Builder, left: Value, right: Value) -> Value:
    return builder.fmul(left, right)


@instruction(vector(vector, vector))
def divide(builder: Builder, left: Value, right: Value) -> Value:
    return builder.fdiv(left, right)


@instruction(vector(vector, vector, vector))
def multiply_add(builder: Builder, left: Value, right: Value, addend: Value) -> Value:
    return call_llvm(builder, "fmuladd", left, right, addend)


class _Bfloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


def multiply_add_pairs(builder: Builder, left: Value, right: Value, addend: Value) -> Value:
    """Each lane of the factors is two bfloat16. Both products are exact, and add in float32."""
    pairs = ir.VectorType(_Bfloat(), 2 * LANES)
    signature = ir.FunctionType(VECTOR, [VECTOR, pairs, pairs])
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    factors = (builder.bitcast(factor, function.args[1].type) for factor in (left, right))
    return builder.call(function, [addend, *factors])


@instruction(vector(vector, vector))
def larger(builder: Builder, left: Value, right: Value) -> Value:
    """The larger in each lane, or `right` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


_TAYLOR = (1 / 5040, 1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0)
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4
_ROUNDER = 1.5 * 2**23 + 127


@instruction(vector(vector))
def exp(builder: Builder, power: Value) -> Value:
    """e to a power: exactly 1 at 0, and exactly 0 where the result would be subnormal."""

    def constant(number: float) -> Value:
        return filled(VECTOR, number)

    power = larger(builder, constant(-88.0), power)
    power = builder.select(builder.fcmp_ordered("<", constant(89.0), power), constant(89.0), power)
    # Adding _ROUNDER leaves the nearest power of two, with float32's bias, in the lowest bits.
    shifted = multiply_add(builder, power, constant(1.4426950408889634), constant(_ROUNDER))
    twos = builder.fsub(shifted, constant(_ROUNDER))
    rest = multiply_add(builder, twos, constant(-_LN2_HIGH), power)
    rest = multiply_add(builder, twos, constant(-_LN2_LOW), rest)
    series = constant(_TAYLOR[0])
    for coefficient in _TAYLOR[1:]:
        series = multiply_add(builder, series, rest, constant(coefficient))
    words = ir.VectorType(INT, LANES)
    scale = builder.shl(builder.bitcast(shifted, words), filled(words, 23))
    return builder.fmul(series, builder.bitcast(scale, VECTOR))
