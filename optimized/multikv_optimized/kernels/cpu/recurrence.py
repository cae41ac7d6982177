"""The delta rule over a few tokens, with one read and one write of a strip of the state.

Let S be the state before them, D[i] the product of the decays up to token i, and k[j, i] the key of
token j times the decays after it, up to token i. Then, with no division:

    change[i] = beta[i] * (value[i] - (key[i] * D[i]) @ S - sum((key[i] . k[j, i]) * change[j]))
    result[i] = (query[i] * D[i]) @ S + sum((query[i] . k[j, i]) * change[j])
    S = D[last] * S + sum(outer(k[j, last], change[j]))

The first sum is over the earlier tokens, and the second takes token i too.
"""

from collections.abc import Iterable
from functools import cache
from itertools import product

from multikv_optimized.kernels.cpu.lanes import lane_sums
from multikv_optimized.kernels.cpu.native import routine
from multikv_optimized.kernels.cpu.stream import prefetching
from multikv_optimized.kernels.cpu.vectors import (
    LANES,
    LONG,
    VECTOR,
    Builder,
    Value,
    filled,
    loop,
    multiply_add,
    offset_by,
    read_at,
    spread,
    variables,
    write_at,
)

STRIP = 4 * LANES
"""The columns of the state that are taken together."""
GROUP = 6
"""The tokens that are taken together, where no state is saved between them."""
ABREAST = 2
"""The most rows that the stream prefetches at once."""

# A token's factors are beta, its dot products, and then rows that are `room` long.
BETA, _DOTS, ROWS = 0, 1, 32
DECAY, KEY, QUERY, _ADDED, VALUES = range(5)
"""They become D[i], key[i] * D[i], query[i] * D[i], k[i, last] and the results."""


def _at(builder: Builder, own: Value, room: Value, row: int, index: Value) -> Value:
    start = offset_by(builder, offset_by(builder, own, ROWS, 4), room, 4 * row)
    return offset_by(builder, start, index, 4)


def _read(builder: Builder, places: list[Value]) -> list[Value]:
    return [read_at(builder, place, VECTOR) for place in places]


def _write(builder: Builder, places: list[Value], vectors: list[Value]) -> None:
    for place, vector in zip(places, vectors, strict=True):
        write_at(builder, place, vector)


def _plus(
    builder: Builder, sums: list[Value], weights: Iterable[Value], rows: list[list[Value]]
) -> list[Value]:
    for weight, row in zip(weights, rows, strict=True):
        sums = [multiply_add(builder, weight, *pair) for pair in zip(row, sums, strict=True)]
    return sums


@cache
def preparer(tokens: int) -> int:
    """A routine `(factors, room, pitch)`, from so many tokens' decays, keys and queries.

    The dot products with k[j, i] stand in order of j, the query's and then the key's.
    """

    def emit(builder: Builder, factors: Value, room: Value, pitch: Value) -> None:
        owns = [offset_by(builder, factors, pitch, 4 * token) for token in range(tokens)]
        dots = [variables(builder, [filled(VECTOR, 0.0)] * (2 * i + 1)) for i in range(tokens)]
        with loop(builder, LONG(0), room, LANES) as channel:
            decay, added = filled(VECTOR, 1.0), list[Value]()
            for own, sums in zip(owns, dots, strict=True):
                places = [_at(builder, own, room, row, channel) for row in (DECAY, KEY, QUERY)]
                fade, key, query = _read(builder, places)
                decay = builder.fmul(decay, fade)
                _write(builder, places, [decay, *(builder.fmul(x, decay) for x in (key, query))])
                added = [*(builder.fmul(earlier, fade) for earlier in added), key]
                for total, pair in zip(sums, product(added, (query, key)), strict=False):
                    builder.store(multiply_add(builder, *pair, builder.load(total)), total)
            for own, key in zip(owns, added, strict=True):
                write_at(builder, _at(builder, own, room, _ADDED, channel), key)
        for own, sums in zip(owns, dots, strict=True):
            for n, totals in enumerate(lane_sums(builder, [*map(builder.load, sums)])):
                write_at(builder, offset_by(builder, own, _DOTS + n * LANES, 4), totals)

    return routine(emit, f"prepare_{tokens}", 3)


@cache
def advancer(tokens: int) -> int:
    """A routine `(new, new_pitch, old, old_pitch, factors, room, pitch, key_dim, column, stream)`.

    It takes the strip at `column` across so many tokens, whose factors are `pitch` apart.
    Each cell counts as one number for the stream.
    """
    side = 4 if tokens == 1 else 2  # so that the sums, and then the changes, fit registers
    width = side * LANES
    # One token is bound by memory, so it prefetches in both its passes over the state.
    abreast, passes = (ABREAST, 2) if tokens == 1 else (1, 1)

    def emit(builder: Builder, *arguments: Value) -> None:
        new, new_pitch, old, old_pitch, factors, room, pitch, key_dim, column, stream = arguments
        owns = [offset_by(builder, factors, pitch, 4 * token) for token in range(tokens)]

        def places(start: Value, skipped: Value) -> list[Value]:
            first = offset_by(builder, start, skipped, 4)
            return [offset_by(builder, first, v, 4 * LANES) for v in range(side)]

        def cells(state: Value, state_pitch: Value, key: Value, skipped: Value) -> list[Value]:
            return places(offset_by(builder, state, builder.mul(key, state_pitch), 4), skipped)

        def factor(token: int, row: int, key: Value) -> Value:
            return spread(builder, _at(builder, owns[token], room, row, key), 0)

        def multiply(members: range, skipped: Value) -> dict[tuple[int, int], list[Value]]:
            """The products of these tokens' keys and queries with the old state."""
            zeros = [filled(VECTOR, 0.0)] * side
            sums = {each: variables(builder, zeros) for each in product(members, (KEY, QUERY))}
            with loop(builder, LONG(0), key_dim, 1) as key:
                if passes == 2:
                    fetch(width)
                state = _read(builder, cells(old, old_pitch, key, skipped))
                for (token, row), totals in sums.items():
                    by = factor(token, row, key)
                    for total, vector in zip(totals, state, strict=True):
                        builder.store(multiply_add(builder, by, vector, builder.load(total)), total)
            return {each: [*map(builder.load, totals)] for each, totals in sums.items()}

        with (
            prefetching(builder, stream, abreast, passes) as fetch,
            loop(builder, LONG(0), LONG(STRIP), width) as skipped,
        ):
            changes: list[list[Value]] = []
            for token, own in enumerate(owns):
                if token % 3 == 0:
                    sums = multiply(range(tokens)[token : token + 3], skipped)
                values = places(_at(builder, own, room, VALUES, column), skipped)
                dots = [spread(builder, own, _DOTS + n) for n in range(2 * token + 1)]
                recalled = _plus(builder, sums[token, KEY], dots[1::2], changes)
                errors = map(builder.fsub, _read(builder, values), recalled)
                changes.append([builder.fmul(spread(builder, own, BETA), one) for one in errors])
                _write(builder, values, _plus(builder, sums[token, QUERY], dots[::2], changes))

            with loop(builder, LONG(0), key_dim, 1) as key:
                fetch(width)
                decay = factor(tokens - 1, DECAY, key)
                state = _read(builder, cells(old, old_pitch, key, skipped))
                state = [builder.fmul(decay, vector) for vector in state]
                added = (factor(token, _ADDED, key) for token in range(tokens))
                state = _plus(builder, state, added, changes)
                _write(builder, cells(new, new_pitch, key, skipped), state)

    return routine(emit, f"advance_{tokens}", 10)
