"""A plug-in with one level: a packer. The reference supplies the index, allocator and store.

From the root of the repository: multikv check --backend examples.python.packer:WidthPacker
"""

from math import lcm

from multikv_contract import Cache, Group, Options, OutOfMemory, Page, Plan, Topology
from multikv_reference.sizes import blocks_needed, buckets, page_bytes, retention, round_up


class WidthPacker:
    """A block is as wide as the largest page, and each group takes as many caches as fit in it."""

    name = "width-packer"
    policies = ("own",)  # so the invariants judge its plans, not the reference's answers
    layouts = ("block",)

    def plan(self, topology: Topology, options: Options) -> Plan:
        largest = max(page_bytes(cache) for cache in topology.caches)
        width = round_up(largest, lcm(*(cache.stride_align for cache in topology.caches)))
        members: list[list[Cache]] = []
        pages = {}
        for bucket in buckets(topology.caches):  # caches that can share a block table
            used = width
            for cache in bucket:
                if used + page_bytes(cache) > width:
                    members.append([])
                    used = 0
                members[-1].append(cache)
                pages[cache.name] = Page(offset=used, stride=width, bytes=page_bytes(cache))
                used += page_bytes(cache)
        groups = tuple(_group(caches, options) for caches in members)
        num_blocks = options.memory_bytes // width
        need = sum(group.blocks_per_request for group in groups)
        if num_blocks - 1 < need:  # block 0 is never handed out
            raise OutOfMemory(f"one request needs {need} blocks of {width} bytes")
        capacity = (num_blocks - 1) // need * options.max_len
        return Plan(
            groups=groups,
            block_bytes=width,
            num_blocks=num_blocks,
            capacity_tokens=capacity,
            pages=pages,
        )


def _group(caches: list[Cache], options: Options) -> Group:
    keep, span = retention(caches[0])
    return Group(
        caches=tuple(cache.name for cache in caches),
        keep=keep,
        span=span,
        block_tokens=caches[0].block_tokens,
        blocks_per_request=blocks_needed(caches[0], options),
    )
