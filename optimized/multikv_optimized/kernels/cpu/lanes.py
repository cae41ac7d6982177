"""Sums and maxima across the lanes of a vector."""

from collections.abc import Callable, Sequence

from multikv_optimized.kernels.cpu.vectors import (
    LANES,
    QUAD,
    Builder,
    Value,
    add,
    instruction,
    larger,
    shuffle,
    vector,
)


def _across_queries(builder: Builder, value: Value, combine: Callable[..., Value]) -> Value:
    distance = QUAD
    while distance < LANES:
        swapped = shuffle(builder, value, value, [lane ^ distance for lane in range(LANES)])
        value, distance = combine(builder, value, swapped), 2 * distance
    return value


@instruction(vector(vector))
def query_max(builder: Builder, value: Value) -> Value:
    """In each lane, the largest of the lanes of the same query."""
    return _across_queries(builder, value, larger)


@instruction(vector(vector))
def query_sum(builder: Builder, value: Value) -> Value:
    """In each lane, the sum of the lanes of the same query."""
    return _across_queries(builder, value, add)


def lane_sums(builder: Builder, sums: Sequence[Value]) -> Sequence[Value]:
    """The sum of the lanes of each vector, in order, packed into as few vectors as hold them."""

    def within(*picks: int) -> list[int]:
        return [at + pick % 4 + LANES * (pick // 4) for at in range(0, LANES, 4) for pick in picks]

    # Shuffles within four lanes are the cheaper, so they take the two rounds that have most.
    rounds = [(within(0, 4, 1, 5), 2), (within(0, 1, 4, 5), 2)]
    rounds += [([lane for lane in range(2 * LANES) if lane % 8 < 4], 4)] * (LANES // 8)
    for lanes, distance in rounds:
        halves = lanes, [lane + distance for lane in lanes]
        sums = [
            builder.fadd(*(shuffle(builder, left, right, half) for half in halves))
            for left, right in zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)
        ]
    return sums
