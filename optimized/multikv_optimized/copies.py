"""A step's block copies, as moves of bytes that may run at the same time."""

from collections.abc import Iterator, Sequence

from multikv_contract import BadInput, Container, Copy, Group, GroupId, Plan
from multikv_optimized.kernels.protocol import Move
from multikv_optimized.overlap import pool_blocks


class Copier:
    def __init__(self, plan: Plan) -> None:
        self._extents = Container(GroupId, (_extents(plan, group) for group in plan.groups))
        self._counts = pool_blocks(plan)

    def waves(self, copies: Sequence[Copy]) -> Iterator[list[Move]]:
        """Splits the copies, in order, wherever one depends on an earlier one."""
        wave: list[Move] = []
        read: set[int] = set()
        written: set[int] = set()
        for number, copy in enumerate(copies):
            extents, count = self._extents[copy.group], self._counts[copy.group.value]
            if not (0 <= copy.source < count and 0 <= copy.target < count):
                raise BadInput(f"names a block outside the pool of {count}", f"copies[{number}]")
            if copy.source == copy.target:
                continue
            if copy.source in written or copy.target in written or copy.target in read:
                yield wave
                wave, read, written = [], set(), set()
            read.add(copy.source)
            written.add(copy.target)
            wave += (
                Move(offset + copy.source * stride, offset + copy.target * stride, size)
                for offset, stride, size in extents
            )
        if wave:
            yield wave


def _extents(plan: Plan, group: Group) -> list[tuple[int, int, int]]:
    """The offset, stride and size of a group's pages, with neighbours joined."""
    extents: list[tuple[int, int, int]] = []
    for page in sorted((plan.pages[name] for name in group.caches), key=lambda page: page.offset):
        offset, stride, size = extents[-1] if extents else (0, None, 0)
        if stride == page.stride and offset + size == page.offset and size + page.bytes <= stride:
            extents[-1] = (offset, page.stride, size + page.bytes)
        else:
            extents.append((page.offset, page.stride, page.bytes))
    return extents
