"""Plans whose pages nearly overlap, or just do."""

from collections.abc import Iterator
from random import Random

from multikv_contract import Group, LatentCache, Page, Plan, Topology

MEMORY_BYTES = 256


def near_overlaps(count: int) -> Iterator[tuple[Topology, Plan]]:
    """Two or three caches with pages of a few bytes, so that their edges often meet."""
    random = Random(0)
    for _ in range(count):
        blocks, shared = random.randint(2, 4), random.random() < 0.7
        common, caches, pages = random.randint(2, 6), [], {}
        for name in "abc"[: random.choice((2, 2, 3))]:
            size = random.choice((1, 1, 2))
            stride = random.choice((common, common, common, size, random.randint(1, 7)))
            offset = random.choice((0, 0, 1, blocks - 1, blocks)) * common + random.randint(0, 3)
            caches.append(LatentCache(name=name, layer=0, dim=size, dtype="uint8", block_tokens=1))
            pages[name] = Page(offset=offset, stride=stride, bytes=size)
        cut = random.choice((0, 1, 1))
        groups = tuple(
            Group(
                caches=names,
                keep="all",
                block_tokens=1,
                blocks_per_request=1,
                block_bytes=None if shared else common,
                num_blocks=None if shared else random.randint(2, 4),
            )
            for names in filter(None, (tuple(pages)[:cut], tuple(pages)[cut:]))
        )
        plan = Plan(
            groups=groups,
            block_bytes=common if shared else None,
            num_blocks=blocks if shared else None,
            capacity_tokens=1,
            pages=pages,
        )
        yield Topology(name="overlaps", caches=tuple(caches)), plan
