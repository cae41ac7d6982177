"""A plan, explained: where its memory goes, and why its groups are what they are."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from multikv_conformance import measures
from multikv_conformance.judges.overlap import first_overlap
from multikv_contract import Case, Group, Plan
from multikv_reference.grouping import vllm_rule
from multikv_reference.ranks import stage_caches, stage_memory
from multikv_reference.sizes import (
    blocks_needed,
    blocks_per_request,
    buckets,
    ceil_div,
    content_bytes,
    page_bytes,
    retention,
)

VLLM_VERSION = "0.35.0"
_COSTLY = 2.0


def size(count: float) -> str:
    """
    >>> size(512), size(1536), size(40 * 2**30)
    ('512 B', '1.50 KiB', '40.00 GiB')
    """
    for unit, name in ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if abs(count) >= unit:
            return f"{count / unit:,.2f} {name}"
    return f"{count} B"


def keeps(group: Group) -> str:
    return f"{group.keep} {group.span}" if group.span else group.keep


@dataclass(frozen=True)
class Explanation:
    case: Case
    plan: Plan

    @property
    def policy(self) -> str:
        options = self.case.options
        if options.policy == "vllm":
            return f"vllm, the default grouping of vLLM {VLLM_VERSION}"
        if options.policy == "optimal":
            limit = f"at most {options.max_groups}" if options.max_groups else "no limit on"
            return f"optimal, with {limit} groups"
        return options.policy

    @property
    def stage(self) -> str | None:
        pipeline = self.case.options.pipeline
        if pipeline is None:
            return None
        first, count = sum(pipeline.layers[: pipeline.stage]), pipeline.layers[pipeline.stage]
        memory = size(stage_memory(self.case.options))
        return f"stage {pipeline.stage}: {count} layers from layer {first}, in {memory}"

    @cached_property
    def waste(self) -> float:
        """Of this stage's caches, if it has any."""
        own = stage_caches(self.case.topology.caches, self.case.options)
        needed = sum(page_bytes(cache) * blocks_needed(cache, self.case.options) for cache in own)
        return measures.request_bytes(self.plan) / needed if needed else 1.0

    def filled(self, group: Group) -> float:
        return self.group_bytes(group) / (self.block_bytes(group) or 1)

    def group_bytes(self, group: Group) -> int:
        return sum(self.plan.pages[name].bytes for name in group.caches)

    def block_bytes(self, group: Group) -> int:
        return group.block_bytes or self.plan.block_bytes or 0

    def rules(self) -> list[str]:
        """For each group, the rule of docs/packing.md that made it, and its part of its bucket."""
        topology, options, groups = self.case.topology, self.case.options, self.plan.groups
        if options.policy in ("published", "own"):
            return [options.policy] * len(groups)
        searched = options.policy == "optimal" and options.hybrid
        rule: str = "optimal" if searched else vllm_rule(topology.caches, options)
        by_name = {cache.name: cache for cache in topology.caches}
        if any(retention(by_name[n])[0] != group.keep for group in groups for n in group.caches):
            rule = "promoted"
        keys = [
            (keeps(g), g.block_tokens, g.keep == "state" and self.plan.pages[g.caches[0]].bytes)
            if g.caches
            else None
            for g in groups
        ]
        parts, seen, rules = Counter(keys), Counter[object](), []
        for key, group in zip(keys, groups, strict=False):
            if key is None:
                rules.append("no cache on this stage")
                continue
            seen[key] += 1
            words = [
                rule,
                f"part {seen[key]} of {parts[key]}" if parts[key] > 1 else "whole bucket",
            ]
            caches = [by_name[name] for name in group.caches]
            if any(cache.block_tokens != group.block_tokens for cache in caches):
                words.append("resized")
            elif any(page_bytes(cache) != self.plan.pages[cache.name].bytes for cache in caches):
                words.append("padded")
            rules.append(", ".join(words))
        return rules

    def causes(self) -> dict[str, int]:
        """The bytes of one request of `max_len` tokens. The first two are what its caches need."""
        options, by_name = self.case.options, {c.name: c for c in self.case.topology.caches}
        causes = Counter[str]()
        for group in self.plan.groups:
            held = group.blocks_per_request
            for cache in (by_name[name] for name in group.caches):
                declared = blocks_needed(cache, options)
                covered = group.block_tokens * (group.shards or 1)
                own = blocks_per_request(*retention(cache), covered, options)
                page = self.plan.pages[cache.name].bytes
                content, padded = content_bytes(cache), page_bytes(cache)
                grown = padded if cache.block_tokens == group.block_tokens else page
                causes["content"] += content * declared
                causes["declared padding"] += (padded - content) * declared
                causes["changed block size"] += grown * own - padded * declared
                causes["keeping more than is read"] += grown * (held - own)
                causes["pages padded by the policy"] += (page - grown) * held
            causes["unfilled blocks"] += (self.block_bytes(group) - self.group_bytes(group)) * held
        return {cause: count for cause, count in causes.items() if count}

    def floor(self) -> float:
        """No `optimal` plan wastes less: this lets a page be cut between two groups."""
        topology, options = self.case.topology, self.case.options
        loads = [
            (sum(map(page_bytes, bucket)), blocks_needed(bucket[0], options))
            for bucket in buckets(topology.caches)
        ]
        limit = options.max_groups or len(topology.caches)
        narrowest = max(map(page_bytes, topology.caches))
        # As the width shrinks, a bucket takes one more group at each of its own widths.
        cuts: dict[int, list[int]] = {narrowest: []}
        for total, blocks in loads:
            for parts in range(1, min(limit, total // narrowest) + 1):
                cuts.setdefault(ceil_div(total, parts), []).append(blocks)
        groups, held, costs = len(loads), sum(blocks for _, blocks in loads), []
        for width in sorted(cuts, reverse=True):
            if groups <= limit:
                costs.append(width * held)
            groups, held = groups + len(cuts[width]), held + sum(cuts[width])
        least = min(costs)
        return least / measures.needed_bytes(topology, options)

    def first_block_past(self, bits: int) -> int | None:
        """The first block id whose byte offset within a cache, id × stride, reaches 2**bits."""
        firsts = [
            first
            for pool in measures.pools_of(self.plan)
            for group in pool.groups
            for name in self.plan.groups[group].caches
            if (first := ceil_div(2**bits, max(self.plan.pages[name].stride, 1))) < pool.num_blocks
        ]
        return min(firsts, default=None)

    def summary(self) -> dict[str, str]:
        """The figures under the table of groups."""
        plan, options = self.plan, self.case.options
        pools = measures.pools_of(plan)
        blocks = f"{pools[0].num_blocks:,} of {pools[0].block_bytes:,} bytes"
        waste = f"{self.waste:,.3f}"
        searched = options.policy == "optimal" and options.hybrid and options.layout == "block"
        if searched and not options.pipeline:
            floor = self.floor()
            waste += f", which is {self.waste / floor - 1:.1%} above the floor of {floor:,.3f}"
        signed, unsigned = self.first_block_past(31), self.first_block_past(32)
        overflow = "no block's byte offset overflows"
        if signed is not None:
            overflow = f"block {signed:,} is the first whose byte offset overflows int32"
            overflow += f", and block {unsigned:,} uint32" if unsigned else ""
        return {
            "blocks": blocks if plan.num_blocks else f"in {len(pools)} pools",
            "capacity": f"{plan.capacity_tokens:,} tokens",
            "full requests": f"{measures.requests_that_fit(plan):,} of {options.max_len:,} tokens,"
            f" {size(measures.request_bytes(plan))} each",
            "waste": waste,
            "32 bits": overflow,
        }

    def warnings(self) -> Iterator[str]:
        if clash := first_overlap(self.plan):
            yield f"no store accepts this plan. Cache {clash[0]}: {clash[1]}."
        for number in measures.underestimated_groups(self.plan):
            yield (
                f"a chunk of group {number} can begin inside a block, so a request may hold one"
                " block more than blocks_per_request."
            )
        if self.waste > _COSTLY:
            yield (
                f"a request takes {self.waste:,.1f} times what its caches need;"
                " try --policy optimal --layout block, or --layout pools."
            )
