"""The policy `optimal`: a branch-and-bound search over the width of a block.

A request takes the block's width times the blocks that it holds. All the groups of a bucket want
the same number of blocks, so at a given width each bucket is best packed into the fewest groups,
whatever the others do. A narrower block never needs fewer groups; therefore the narrowest width of
an interval, times the blocks needed above the interval, bounds every cost within it.
"""

from collections.abc import Iterator
from dataclasses import replace
from heapq import heappop, heappush
from math import isqrt
from typing import NamedTuple

from multikv_contract import IncompatiblePages, Options
from multikv_optimized.bins import ExactPacker, GreedyPacker
from multikv_optimized.grouping import vllm_groups
from multikv_optimized.sizes import Grouping, Member, ceil_div, split_by, stride_align, width

MOST_EXACT_CACHES = 9
"""Up to here buckets are packed exactly, and the search runs to its end."""

_MOST_WORK = 100_000
"""Packing steps after which the search stops. A count, unlike a clock, gives one plan anywhere."""


class _Score(NamedTuple):
    """The lower, the better. `width` counts in units of the stride alignment."""

    cost: int
    groups: int
    width: int


def optimal_groups(members: list[Member], options: Options) -> Grouping:
    """The grouping of least waste that the search finds, or vLLM's if that is better."""
    search = _Search(members, options)
    candidates = [search.groups_at(search.best_limit())]
    vllm = vllm_groups(members, replace(options, layout="block"))
    if len(vllm) <= search.most_groups:
        candidates.append(vllm)
    best = min(candidates, key=search.score)
    homes = {name: home for home, group in enumerate(best) for name, _ in group}
    ordered: dict[int, list[Member]] = {}
    for member in members:
        ordered.setdefault(homes[member[0]], []).append(member)
    return list(ordered.values())


class _Search:
    """Widths and limits count in units of the stride alignment, of which a block is a multiple."""

    def __init__(self, members: list[Member], options: Options) -> None:
        self.most_groups = options.max_groups or len(members)
        self._options = options
        self._unit = stride_align(members)
        self._largest_page = max(form.page for _, form in members)
        self._buckets = split_by("table", members)
        if len(self._buckets) > self.most_groups:
            (first, _), (other, _) = self._buckets[0][0], self._buckets[1][0]
            raise IncompatiblePages(
                f"max_groups is {self.most_groups}, but the caches fall into {len(self._buckets)} "
                f"buckets that cannot share a table, such as those of {first!r} and {other!r}"
            )
        packer = ExactPacker if len(members) <= MOST_EXACT_CACHES else GreedyPacker
        self._packers = [packer([form.page for _, form in bucket]) for bucket in self._buckets]
        self._wants = [bucket[0][1].blocks_per_request(options) for bucket in self._buckets]
        self._work = 0

    def best_limit(self) -> int:
        """The limit on a group's width that gave the best score."""
        return min(self._trials())[1]

    def groups_at(self, limit: int) -> Grouping:
        groups: dict[tuple[int, int], list[Member]] = {}
        for number, (bucket, packer) in enumerate(zip(self._buckets, self._packers, strict=True)):
            for member, home in zip(bucket, packer.homes(limit * self._unit), strict=True):
                groups.setdefault((number, home), []).append(member)
        return list(groups.values())

    def score(self, groups: Grouping) -> _Score:
        blocks = sum(group[0][1].blocks_per_request(self._options) for group in groups)
        block_width = ceil_div(max(map(width, groups)), self._unit)
        return _Score(block_width * blocks, len(groups), block_width)

    def _trials(self) -> Iterator[tuple[_Score, int]]:
        """Scores that keep to `max_groups`, each with its limit. The lowest bound goes first."""
        widest = ceil_div(max(map(width, self._buckets)), self._unit)
        mean_width = ceil_div(sum(map(width, self._buckets)), self.most_groups)
        narrowest = ceil_div(max(self._largest_page, mean_width), self._unit)
        blocks = sum(self._wants)
        best = _Score(widest * blocks, len(self._buckets), widest)
        yield best, widest
        intervals: list[tuple[int, int, int, int]] = []

        def keep_open(low: int, high: int, fewest_blocks: int) -> None:
            if low <= high:
                heappush(intervals, (low * fewest_blocks, low, high, fewest_blocks))

        keep_open(narrowest, widest - 1, blocks)
        while intervals and self._work < _MOST_WORK:
            bound, low, high, fewest_blocks = heappop(intervals)
            if bound > best.cost:
                return
            limit = isqrt(low * high)
            score, blocks = self._pack(limit)
            keep_open(limit + 1, high, fewest_blocks)
            if score.groups <= self.most_groups:
                keep_open(low, score.width - 1, blocks)
                best = min(best, score)
                yield score, limit

    def _pack(self, limit: int) -> tuple[_Score, int]:
        """The score at one limit, and the blocks that a request then holds."""
        groups = widest = blocks = 0
        for packer, want in zip(self._packers, self._wants, strict=True):
            fit = packer.fit(limit * self._unit)
            groups += fit.groups
            blocks += fit.groups * want
            widest = max(widest, fit.widest)
            self._work += fit.work
        block_width = ceil_div(widest, self._unit)
        return _Score(block_width * blocks, groups, block_width), blocks
