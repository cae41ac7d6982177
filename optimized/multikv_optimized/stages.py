"""Pipeline stages: each cache's stage is found once, and a grouping is cut in one pass."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from multikv_contract import Cache, Pipeline
from multikv_optimized.sizes import Grouping


class Stage(NamedTuple):
    """Every group, with its members on this stage."""

    groups: Grouping
    memory: int


def stage_numbers(caches: Sequence[Cache], pipeline: Pipeline) -> dict[str, int]:
    """By name. The last stage has no end, and takes the draft model."""
    ends = list(accumulate(pipeline.layers[:-1]))
    return {c.name: len(ends) if c.draft else bisect_right(ends, c.layer) for c in caches}


def cut(
    groups: Grouping, homes: dict[str, int], pipeline: Pipeline, memory: int
) -> tuple[Stage, list[Stage]]:
    """The stage that is asked for, and all those that have a cache."""
    memories = pipeline.memory_bytes or (memory,) * len(pipeline.layers)
    stages = {
        number: Stage([[] for _ in groups], memories[number])
        for number in sorted({pipeline.stage, *homes.values()})
    }
    for number, group in enumerate(groups):
        for member in group:
            stages[homes[member[0]]].groups[number].append(member)
    return stages[pipeline.stage], [stage for stage in stages.values() if any(stage.groups)]
