"""The figures that a release of vLLM logs at start-up, worked out from a plan's groups."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from multikv_conformance.measures import without_memory_limit
from multikv_contract import Case, LatentCache, Plan, Planner
from multikv_models.families.release import Release
from multikv_reference.ranks import each_stage, stage_memory
from multikv_reference.sizes import blocks_per_request, ceil_div

GIB = 2**30


@dataclass(frozen=True)
class Started:
    tokens: int
    max_len: int
    concurrency: float | None = None

    def __str__(self) -> str:
        times = "" if self.concurrency is None else f", {self.concurrency:.2f}x"
        return f"GPU KV cache size {self.tokens:,} tokens{times} at {self.max_len:,} per request"


@dataclass(frozen=True)
class Refused:
    """`needed` and `available` are in GiB."""

    max_len: int
    needed: float
    available: float
    longest: int | None

    def __str__(self) -> str:
        longest = f", and the longest that fits is {self.longest:,}" if self.longest else ""
        return (
            f"no start: {self.max_len:,} tokens need {self.needed:.2f} GiB,"
            f" {self.available:.2f} GiB is available{longest}"
        )


@dataclass(frozen=True)
class Sizing:
    """`plans` are those of the stages, with no limit on memory."""

    case: Case
    plans: tuple[Plan, ...]
    release: Release

    @classmethod
    def of(cls, planner: Planner, case: Case, release: Release) -> "Sizing":
        stages = each_stage(without_memory_limit(case.options))
        return cls(case, tuple(planner.plan(case.topology, each) for each in stages), release)

    @cached_property
    def memories(self) -> list[int]:
        return [stage_memory(stage) for stage in each_stage(self.case.options)]

    def outcome(self, more: int = 0) -> Started | Refused:
        """With `more` bytes of memory on every GPU."""
        max_len = self.case.options.max_len
        for plan, memory in zip(self.plans, self.memories, strict=True):
            width = self._widths(plan)[1]
            available = memory + more - self.held_back(plan)
            if (needed := width * sum(self._blocks(max_len))) > available and width:
                return Refused(
                    max_len, needed / GIB, available / GIB, self._longest(available // width)
                )
        return self.started(self.num_blocks(more))

    def held_back(self, plan: Plan) -> int:
        """The bytes of block 0, if the check at start-up leaves them out."""
        return (plan.block_bytes or 0) * self.release.has("block 0 held back")

    def block_bytes(self) -> list[int]:
        return [self._widths(plan)[0] for plan in self.plans]

    def num_blocks(self, more: int = 0) -> int:
        pairs = zip(self.memories, self.block_bytes(), strict=True)
        return min((memory + more) // width for memory, width in pairs if width)

    def longest(self) -> int:
        """What `--max-model-len auto` finds."""
        return self._longest(self.num_blocks() - 1)

    def started(self, num_blocks: int) -> Started:
        max_len, groups = self.case.options.max_len, self.plans[0].groups
        concurrency = num_blocks / self.request_blocks
        if self.release.has("capacity from concurrency"):
            return Started(int(concurrency * max_len), max_len, concurrency)
        block = min(group.block_tokens for group in groups) * self.case.options.dcp_size
        return Started(num_blocks // len(groups) * block, max_len, concurrency)

    @cached_property
    def request_blocks(self) -> int:
        """Older releases counted a packed model's request in bytes, over its widest group's."""
        blocks = self._blocks(self.case.options.max_len)
        if not self._in_slots or self.release.has("DeepSeek-V4 unpadded"):
            return sum(blocks)
        sizes = [sum(pages.elements()) for pages in self._pages(self.plans[0])]
        held = sum(size * count for size, count in zip(sizes, blocks, strict=True))
        return ceil_div(held, sizes[self._anchor])

    def _blocks(self, max_len: int) -> list[int]:
        options = replace(self.case.options, max_len=max_len)
        return [
            blocks_per_request(g.keep, g.span, g.block_tokens * (g.shards or 1), options)
            for g in self.plans[0].groups
        ]

    def _longest(self, blocks: int) -> int:
        lengths = range(1, self.case.options.max_len + 1)
        return bisect_left(lengths, True, key=lambda length: sum(self._blocks(length)) > blocks)

    @cached_property
    def _anchor(self) -> int:
        groups = enumerate(self.plans[0].groups)
        return next((number for number, g in groups if g.keep == "all" and g.caches), -1)

    @cached_property
    def _in_slots(self) -> bool:
        """Whether this is DeepSeek-V4, in a release that gave each page size slots of its own."""
        caches = self.case.topology.caches
        windows = any(isinstance(cache, LatentCache) and cache.span for cache in caches)
        early = not self.release.has("DeepSeek-V4 checked as allocated")
        return windows and early and self._anchor >= 0 and len(self.plans) == 1

    def _pages(self, plan: Plan) -> list[Counter[int]]:
        """Each group's pages, padded to a size that the group of compressed rows has."""
        pages = [[plan.pages[name].bytes for name in group.caches] for group in plan.groups]
        if self.release.has("DeepSeek-V4 unpadded"):
            return [Counter(sizes) for sizes in pages]
        slots = set(pages[self._anchor])
        return [
            Counter(min((slot for slot in slots if slot >= size), default=size) for size in sizes)
            for sizes in pages
        ]

    def _widths(self, plan: Plan) -> tuple[int, int]:
        """A block's bytes as they are allocated, and as the check at start-up counts them."""
        allocated = plan.block_bytes or 0
        if not self._in_slots:
            return allocated, allocated
        groups, slots = self._pages(plan), Counter[int]()
        for pages in groups:
            slots |= pages
        checked = max(slots.values()) * sum(groups[self._anchor].keys())
        if not self.release.has("DeepSeek-V4 in slots by page size"):
            return checked, checked
        unpadded = self.release.has("DeepSeek-V4 unpadded")
        return allocated if unpadded else sum(slots.elements()), checked
