"""The layouts: from groups to byte addresses."""

from dataclasses import replace
from math import lcm

from multikv_contract import Cache, Group, IncompatiblePages, Options, OutOfMemory, Page, Plan
from multikv_reference.grouping import Groups
from multikv_reference.ranks import each_stage, stage_caches, stage_memory
from multikv_reference.sizes import blocks_needed, classes, page_bytes, retention, round_up, shards

POOL_ALIGN = 256


def place(groups: Groups, options: Options) -> Plan:
    """One stage's plan of the whole model's groups, under the layout that the options name.

    One scheduler hands out block ids for all stages. So each stage has every group, even one with
    no cache there, and only as many blocks as the stage that has fewest.
    """
    described = tuple(describe(group, options) for group in groups)
    if options.layout == "pools":
        return in_separate_pools(groups, described, options)
    width = block_width if options.layout == "block" else layer_width
    counts = []
    for stage in each_stage(options):
        if its_width := width(on_stage(groups, stage)):
            counts.append((stage_memory(stage) // its_width, its_width))
    num_blocks, tightest = min(counts)
    need = sum(group.blocks_per_request for group in described)
    if num_blocks - 1 < need:
        raise OutOfMemory(f"one request needs {need} blocks of {tightest} bytes, and block 0")
    own = on_stage(groups, options)
    block_bytes = width(own)
    pages: dict[str, Page] = {}
    for group in own:
        if options.layout == "block":
            pages |= side_by_side(group, 0, block_bytes)
        else:
            pages |= one_after_another(group, num_blocks)
    return Plan(
        groups=described,
        block_bytes=block_bytes,
        num_blocks=num_blocks,
        capacity_tokens=int(num_blocks / need * options.max_len),
        pages=pages,
    )


def on_stage(groups: Groups, options: Options) -> Groups:
    return [stage_caches(group, options) for group in groups]


def in_separate_pools(groups: Groups, described: tuple[Group, ...], options: Options) -> Plan:
    """The pools stand in group order, each with the fewest blocks that any stage gives it."""
    by_stage = []
    for stage in each_stage(options):
        if any(own := on_stage(groups, stage)):
            by_stage.append(shared_out(own, described, stage_memory(stage)))
    pools, capacities, start = [], [], 0
    pages: dict[str, Page] = {}
    for number, group in enumerate(on_stage(groups, options)):
        width, num_blocks = block_width([group]), min(counts[number] for counts in by_stage)
        pools.append(replace(described[number], block_bytes=width, num_blocks=num_blocks))
        capacities.append((num_blocks - 1) * options.max_len // pools[-1].blocks_per_request)
        pages |= side_by_side(group, start, width)
        start = round_up(start + num_blocks * width, POOL_ALIGN)
    return Plan(groups=tuple(pools), capacity_tokens=min(capacities), pages=pages)


def shared_out(groups: Groups, described: tuple[Group, ...], memory: int) -> list[int]:
    """Each group gets its own block 0, and a share of the rest in proportion to its need."""
    spare, need = memory - POOL_ALIGN * (len(groups) - 1), 0
    for group, each in zip(groups, described, strict=True):
        spare -= block_width([group])
        need += block_width([group]) * each.blocks_per_request
    if spare < need:
        raise OutOfMemory(f"one request needs {need} bytes, and each pool its block 0")
    return [1 + spare * each.blocks_per_request // need for each in described]


def describe(group: list[Cache], options: Options) -> Group:
    """Only a group that keeps all can be sharded."""
    first = group[0]
    keep, span = retention(first)
    if keep != "all" and shards(first, options) > 1:
        raise IncompatiblePages(
            f"decode context parallelism cannot shard {first.name!r}, which keeps a {keep}"
        )
    return Group(
        caches=tuple(cache.name for cache in stage_caches(group, options)),
        keep=keep,
        span=span,
        block_tokens=first.block_tokens,
        blocks_per_request=blocks_needed(first, options),
        shards=shards(first, options) if options.dcp_size > 1 else None,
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
