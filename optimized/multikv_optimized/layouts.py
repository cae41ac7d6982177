"""The layouts: from groups to byte addresses and capacity.

Each takes a form of every group, the stage to place, and the stages whose memory bounds the pool.
"""

from itertools import chain

from multikv_contract import Group, IncompatiblePages, Options, OutOfMemory, Page, Plan
from multikv_optimized.sizes import Form, Grouping, Member, round_up, split_by, stride_align, width
from multikv_optimized.stages import Stage

_POOL_ALIGN = 256


def place_by_block(forms: list[Form], own: Stage, stages: list[Stage], options: Options) -> Plan:
    """One pool, in which a block holds one group's pages side by side."""
    widths = [
        round_up(max(map(width, stage.groups)), stride_align(chain(*stage.groups)))
        for stage in stages
    ]
    block_bytes, pages = _own_width(own, stages, widths), dict[str, Page]()
    for group in own.groups:
        pages |= _side_by_side(group, 0, block_bytes)
    num_blocks = _num_blocks(forms, stages, widths, options)
    return _one_pool(forms, own, options, block_bytes, num_blocks, pages)


def place_by_layer(forms: list[Form], own: Stage, stages: list[Stage], options: Options) -> Plan:
    """One pool, in which each cache has all its blocks together."""
    widths = [_layer_width(stage.groups) for stage in stages]
    num_blocks, pages = _num_blocks(forms, stages, widths, options), {}
    for group in own.groups:
        offset = 0
        for name, form in _address_order(group):
            stride = round_up(form.page, form.cache.stride_align)
            pages[name] = Page(offset=offset, stride=stride, bytes=form.page)
            offset += num_blocks * stride
    return _one_pool(forms, own, options, _own_width(own, stages, widths), num_blocks, pages)


def place_in_pools(forms: list[Form], own: Stage, stages: list[Stage], options: Options) -> Plan:
    """A pool for each group, sized by need."""
    wants = [form.blocks_per_request(options) for form in forms]
    budgets = [_spare_and_need(stage, wants, options) for stage in stages]
    described, capacities, start = [], [], 0
    pages: dict[str, Page] = {}
    for form, group, want in zip(forms, own.groups, wants, strict=True):
        block_bytes = _pool_width(group)
        num_blocks = 1 + min(spare * want // need for spare, need in budgets)
        described.append(_describe(form, group, options, block_bytes, num_blocks))
        capacities.append((num_blocks - 1) * options.max_len // want)
        pages |= _side_by_side(group, start, block_bytes)
        start = round_up(start + num_blocks * block_bytes, _POOL_ALIGN)
    return Plan(groups=tuple(described), capacity_tokens=min(capacities), pages=pages)


def _pool_width(group: list[Member]) -> int:
    return round_up(width(group), stride_align(group))


def _spare_and_need(stage: Stage, wants: list[int], options: Options) -> tuple[int, int]:
    """The bytes that a stage can share out among its pools, and those of one request."""
    widths = list(map(_pool_width, stage.groups))
    set_aside = sum(widths) + _POOL_ALIGN * (len(widths) - 1)
    need = sum(block_bytes * want for block_bytes, want in zip(widths, wants, strict=True))
    _require_memory(set_aside + need, stage, options)
    return stage.memory - set_aside, need


def _layer_width(groups: Grouping) -> int:
    ordered = [_address_order(group) for group in groups]
    strides = [
        [round_up(form.page, form.cache.stride_align) for _, form in group] for group in ordered
    ]
    if len({form.page for _, form in chain(*groups)}) > 1:
        _require_equal_strides(ordered, strides)
    return max(map(sum, strides))


def _own_width(own: Stage, stages: list[Stage], widths: list[int]) -> int:
    """A stage with no cache is not among the stages, and its blocks take no bytes."""
    return sum(each for stage, each in zip(stages, widths, strict=True) if stage is own)


def _num_blocks(forms: list[Form], stages: list[Stage], widths: list[int], options: Options) -> int:
    need = sum(form.blocks_per_request(options) for form in forms)
    for stage, block_bytes in zip(stages, widths, strict=True):
        _require_memory((1 + need) * block_bytes, stage, options)
    return min(stage.memory // each for stage, each in zip(stages, widths, strict=True))


def _one_pool(
    forms: list[Form],
    own: Stage,
    options: Options,
    block_bytes: int,
    num_blocks: int,
    pages: dict[str, Page],
) -> Plan:
    described = tuple(_describe(*pair, options) for pair in zip(forms, own.groups, strict=True))
    need = sum(group.blocks_per_request for group in described)
    return Plan(
        groups=described,
        block_bytes=block_bytes,
        num_blocks=num_blocks,
        capacity_tokens=int(num_blocks / need * options.max_len),
        pages=pages,
    )


def _describe(
    form: Form,
    group: list[Member],
    options: Options,
    block_bytes: int | None = None,
    num_blocks: int | None = None,
) -> Group:
    return Group(
        caches=tuple([name for name, _ in group]),
        keep=form.keep,
        span=form.span,
        block_tokens=form.cache.block_tokens,
        blocks_per_request=form.blocks_per_request(options),
        block_bytes=block_bytes,
        num_blocks=num_blocks,
        shards=None if options.dcp_size == 1 else form.shards(options),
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


def _require_memory(needed: int, stage: Stage, options: Options) -> None:
    if stage.memory < needed:
        raise OutOfMemory(
            f"one request of {options.max_len} tokens needs {needed} bytes, "
            f"and there are {stage.memory}"
        )
