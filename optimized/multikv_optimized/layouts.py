"""The layouts: from groups to byte addresses and capacity."""

from itertools import chain

from multikv_contract import Group, IncompatiblePages, Options, OutOfMemory, Page, Plan
from multikv_optimized.sizes import Grouping, Member, round_up, split_by, stride_align, width

_POOL_ALIGN = 256


def place_by_block(groups: Grouping, options: Options) -> Plan:
    """One pool, in which a block holds one group's pages side by side."""
    block_bytes = round_up(max(map(width, groups)), stride_align(chain(*groups)))
    pages: dict[str, Page] = {}
    for group in groups:
        pages |= _side_by_side(group, 0, block_bytes)
    return _one_pool(groups, options, block_bytes, pages)


def place_by_layer(groups: Grouping, options: Options) -> Plan:
    """One pool, in which each cache has all its blocks together."""
    ordered = [_address_order(group) for group in groups]
    strides = [
        [round_up(form.page, form.cache.stride_align) for _, form in group] for group in ordered
    ]
    if len({form.page for _, form in chain(*groups)}) > 1:
        _require_equal_strides(ordered, strides)
    block_bytes = max(map(sum, strides))
    num_blocks = options.memory_bytes // block_bytes
    pages = {}
    for group, group_strides in zip(ordered, strides, strict=True):
        offset = 0
        for (name, form), stride in zip(group, group_strides, strict=True):
            pages[name] = Page(offset=offset, stride=stride, bytes=form.page)
            offset += num_blocks * stride
    return _one_pool(groups, options, block_bytes, pages)


def place_in_pools(groups: Grouping, options: Options) -> Plan:
    """A pool for each group, sized by need."""
    widths = [round_up(width(group), stride_align(group)) for group in groups]
    wants = [group[0][1].blocks_per_request(options) for group in groups]
    set_aside = sum(widths) + _POOL_ALIGN * (len(groups) - 1)
    need = sum(block_bytes * want for block_bytes, want in zip(widths, wants, strict=True))
    _require_memory(set_aside + need, options)
    spare = options.memory_bytes - set_aside
    described, capacities, start = [], [], 0
    pages: dict[str, Page] = {}
    for group, block_bytes, want in zip(groups, widths, wants, strict=True):
        num_blocks = 1 + spare * want // need
        described.append(_describe(group, options, block_bytes, num_blocks))
        capacities.append((num_blocks - 1) * options.max_len // want)
        pages |= _side_by_side(group, start, block_bytes)
        start = round_up(start + num_blocks * block_bytes, _POOL_ALIGN)
    return Plan(groups=tuple(described), capacity_tokens=min(capacities), pages=pages)


def _one_pool(groups: Grouping, options: Options, block_bytes: int, pages: dict[str, Page]) -> Plan:
    described = tuple(_describe(group, options) for group in groups)
    need = sum(group.blocks_per_request for group in described)
    _require_memory((1 + need) * block_bytes, options)
    num_blocks = options.memory_bytes // block_bytes
    return Plan(
        groups=described,
        block_bytes=block_bytes,
        num_blocks=num_blocks,
        capacity_tokens=int(num_blocks / need * options.max_len),
        pages=pages,
    )


def _describe(
    group: list[Member],
    options: Options,
    block_bytes: int | None = None,
    num_blocks: int | None = None,
) -> Group:
    form = group[0][1]
    return Group(
        caches=tuple([name for name, _ in group]),
        keep=form.keep,
        span=form.span,
        block_tokens=form.cache.block_tokens,
        blocks_per_request=form.blocks_per_request(options),
        block_bytes=block_bytes,
        num_blocks=num_blocks,
    )


def _address_order(group: list[Member]) -> list[Member]:
    return group if len(group) == 1 else list(chain(*split_by("shape", group)))


def _side_by_side(group: list[Member], offset: int, stride: int) -> dict[str, Page]:
    pages = {}
    for name, form in _address_order(group):
        pages[name] = Page(offset=offset, stride=stride, bytes=form.page)
        offset += form.page
    return pages


def _require_equal_strides(ordered: Grouping, strides: list[list[int]]) -> None:
    """Refuses groups that would lay caches of different strides over the same bytes."""
    longest = max(range(len(strides)), key=lambda number: len(strides[number]))
    for number, group_strides in enumerate(strides):
        for place, stride in enumerate(group_strides):
            if stride != strides[longest][place]:
                raise IncompatiblePages(
                    f"layout 'layer' would lay {ordered[number][place][0]!r} of group {number} "
                    f"(stride {stride}) over {ordered[longest][place][0]!r} of group {longest} "
                    f"(stride {strides[longest][place]}); "
                    "layouts 'block' and 'pools' allow different strides"
                )


def _require_memory(needed: int, options: Options) -> None:
    if options.memory_bytes < needed:
        raise OutOfMemory(
            f"one request of {options.max_len} tokens needs {needed} bytes, "
            f"and there are {options.memory_bytes}"
        )
