"""The layouts: from groups to byte addresses."""

from dataclasses import replace
from math import lcm

from multikv_contract import Cache, Group, IncompatiblePages, Options, OutOfMemory, Page, Plan
from multikv_reference.grouping import Groups
from multikv_reference.sizes import blocks_needed, classes, page_bytes, retention, round_up

POOL_ALIGN = 256


def place(groups: Groups, options: Options) -> Plan:
    """The plan of these groups under the layout that the options name."""
    if options.layout == "pools":
        return in_separate_pools(groups, options)
    block_bytes = block_width(groups) if options.layout == "block" else layer_width(groups)
    num_blocks = options.memory_bytes // block_bytes
    need = sum(blocks_needed(group[0], options) for group in groups)
    if num_blocks - 1 < need:
        raise OutOfMemory(f"one request needs {need} blocks of {block_bytes} bytes, and block 0")
    pages: dict[str, Page] = {}
    for group in groups:
        if options.layout == "block":
            pages |= side_by_side(group, 0, block_bytes)
        else:
            pages |= one_after_another(group, num_blocks)
    return Plan(
        groups=tuple(describe(group, options) for group in groups),
        block_bytes=block_bytes,
        num_blocks=num_blocks,
        capacity_tokens=int(num_blocks / need * options.max_len),
        pages=pages,
    )


def in_separate_pools(groups: Groups, options: Options) -> Plan:
    """Each group gets its own block 0, and a share of the rest in proportion to its need."""
    spare = options.memory_bytes - POOL_ALIGN * (len(groups) - 1)
    need = 0
    for group in groups:
        spare -= block_width([group])
        need += block_width([group]) * blocks_needed(group[0], options)
    if spare < need:
        raise OutOfMemory(f"one request needs {need} bytes, and each pool its block 0")
    described, capacities, start = [], [], 0
    pages: dict[str, Page] = {}
    for group in groups:
        width, blocks = block_width([group]), blocks_needed(group[0], options)
        num_blocks = 1 + spare * blocks // need
        described.append(
            replace(describe(group, options), block_bytes=width, num_blocks=num_blocks)
        )
        capacities.append((num_blocks - 1) * options.max_len // blocks)
        pages |= side_by_side(group, start, width)
        start = round_up(start + num_blocks * width, POOL_ALIGN)
    return Plan(groups=tuple(described), capacity_tokens=min(capacities), pages=pages)


def describe(group: list[Cache], options: Options) -> Group:
    keep, span = retention(group[0])
    return Group(
        caches=tuple(cache.name for cache in group),
        keep=keep,
        span=span,
        block_tokens=group[0].block_tokens,
        blocks_per_request=blocks_needed(group[0], options),
    )


def in_address_order(group: list[Cache]) -> list[Cache]:
    """Caches of one shape together. Members of a group already agree on `keep` and `span`."""
    shapes = classes(group, lambda cache: replace(cache, name="", layer=0, draft=False))
    return [cache for shape in shapes for cache in shape]


def block_width(groups: Groups) -> int:
    """Layout `block`: the widest group, rounded up to suit every cache's alignment."""
    widest = max(sum(page_bytes(cache) for cache in group) for group in groups)
    return round_up(widest, lcm(*(cache.stride_align for group in groups for cache in group)))


def side_by_side(group: list[Cache], offset: int, stride: int) -> dict[str, Page]:
    pages = {}
    for cache in in_address_order(group):
        pages[cache.name] = Page(offset=offset, stride=stride, bytes=page_bytes(cache))
        offset += page_bytes(cache)
    return pages


def layer_stride(cache: Cache) -> int:
    return round_up(page_bytes(cache), cache.stride_align)


def layer_width(groups: Groups) -> int:
    """Layout `layer`: the largest sum of strides. Unequal pages must line up across groups."""
    strides = [[layer_stride(cache) for cache in in_address_order(group)] for group in groups]
    if len({page_bytes(cache) for group in groups for cache in group}) > 1:
        longest = max(strides, key=len)
        for number, own in enumerate(strides):
            if own != longest[: len(own)]:
                raise IncompatiblePages(
                    f"under layout 'layer' the strides of group {number} must match those of"
                    f" group {strides.index(longest)}, which they overlay; try layout 'block'"
                )
    return max(sum(own) for own in strides)


def one_after_another(group: list[Cache], num_blocks: int) -> dict[str, Page]:
    pages, offset = {}, 0
    for cache in in_address_order(group):
        pages[cache.name] = Page(offset=offset, stride=layer_stride(cache), bytes=page_bytes(cache))
        offset += num_blocks * layer_stride(cache)
    return pages
