"""Cases for pipeline stages and decode context parallelism."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from random import Random

from multikv_conformance.cases.corners import is_corner
from multikv_conformance.declared import part_of
from multikv_conformance.measures import memory_for
from multikv_contract import (
    Cache,
    Case,
    Pipeline,
    PlanRefused,
    StateCache,
    Unsupported,
)
from multikv_reference.grouping import promoted_apart
from multikv_reference.plan import plan as reference_plan
from multikv_reference.ranks import each_stage, even_layers, in_stage_order
from multikv_reference.sizes import buckets, classes, is_replicated


def stages_of(case: Case) -> list[Case]:
    """The same case on each of its stages."""
    return [replace(case, options=options) for options in each_stage(case.options)]


def deployments(case: Case, parallelism: Collection[str]) -> Iterator[Case]:
    """A model on two stages and on three, sharded over four ranks, and both at once."""
    layers = 1 + max(cache.layer for cache in case.topology.caches)
    sharded = _sharded(case, 4, _local(case))
    if "pipeline" in parallelism:
        for stages in (2, 3):
            yield _staged(case, even_layers(layers, stages))
    if "dcp" in parallelism:
        yield sharded
    if "dcp" in parallelism and "pipeline" in parallelism:
        yield _staged(sharded, (1, layers - 1))


def with_ranks(random: Random, case: Case, parallelism: Collection[str]) -> Case:
    """A generated case, on stages or shards or both. Its memory is mostly near what it needs."""
    words = sorted(parallelism)
    used = random.choice([words, *([word] for word in words)])
    if "dcp" in used:
        case = _sharded(case, random.choice((2, 2, 3, 4, 8, 1)), _replicas(random, case))
    if "pipeline" in used:
        case = _staged(case, _partition(random, case))
    if any(map(is_corner, _as_grouped(case))):  # then `is_corner` must see what the policy sees
        caches = tuple(in_stage_order(case.topology.caches, case.options))
        options = replace(case.options, hybrid=True)
        case = Case(topology=replace(case.topology, caches=caches), options=options)
    try:
        return _with_memory(random, case)
    except (PlanRefused, Unsupported):
        return case


def simpler_ranks(case: Case) -> Iterator[Case]:
    """For shrinking: one memory for all stages, two stages as one, two ranks, or no replica."""
    options, pipeline = case.options, case.options.pipeline
    if pipeline and pipeline.memory_bytes:
        one = replace(options, pipeline=replace(pipeline, memory_bytes=None))
        for memory in sorted(set(pipeline.memory_bytes)):
            yield replace(case, options=replace(one, memory_bytes=memory))
    elif pipeline:
        layers = pipeline.layers
        for n in range(1, len(layers)):
            joined = (*layers[: n - 1], layers[n - 1] + layers[n], *layers[n + 1 :])
            fewer = Pipeline(layers=joined, stage=pipeline.stage - (pipeline.stage >= n))
            yield replace(case, options=replace(options, pipeline=fewer))
    if options.dcp_size > 2:
        yield replace(case, options=replace(options, dcp_size=2))
    old = case.topology.caches
    caches = tuple(c if isinstance(c, StateCache) else replace(c, replicated=False) for c in old)
    if caches != old:
        yield replace(case, topology=replace(case.topology, caches=caches))


def _staged(case: Case, layers: tuple[int, ...]) -> Case:
    return replace(case, options=replace(case.options, pipeline=Pipeline(layers=layers)))


def _sharded(case: Case, dcp_size: int, replicas: Collection[str]) -> Case:
    caches = tuple(
        replace(c, replicated=True) if c.name in replicas and not isinstance(c, StateCache) else c
        for c in case.topology.caches
    )
    topology = replace(case.topology, caches=caches)
    return Case(topology=topology, options=replace(case.options, dcp_size=dcp_size))


def _local(case: Case, keeps: Collection[str] = ("window", "chunk", "ring")) -> set[str]:
    return {c.name for c in case.topology.caches if getattr(c, "keep", None) in keeps}


def _replicas(random: Random, case: Case) -> set[str]:
    """Those that must be, and perhaps the draft model's or a bucket's.

    A window may stay sharded, to be refused. vLLM refuses a chunk or a ring only after it plans.
    """
    caches = case.topology.caches
    drafts = [cache for cache in caches if cache.draft]
    chosen: list[Cache] = random.choice(([], drafts, random.choice(buckets(caches))))
    forced = _local(case) if random.random() < 0.85 else _local(case, ("chunk", "ring"))
    return forced | {cache.name for cache in chosen}


def _partition(random: Random, case: Case) -> tuple[int, ...]:
    """Mostly with a cache on every stage. It may end before the last layers."""
    layers = sorted({cache.layer for cache in case.topology.caches if not cache.draft}) or [0]
    stages = random.choice((2, 2, 3, 4))
    if random.random() < 0.15:
        return even_layers(layers[-1] + 1, stages)
    cuts = sorted(random.sample(layers[1:], min(stages - 1, len(layers) - 1)))
    ends = [*cuts, layers[-1] + random.choice((1, 1, 0))]
    return tuple(end - start for start, end in zip([0, *cuts], ends, strict=True))


def _as_grouped(case: Case) -> Iterator[Case]:
    """The plain cases that the policy `vllm` groups, one after another, to group this one."""
    caches = in_stage_order(case.topology.caches, case.options)
    whole = replace(case.topology, caches=tuple(caches))
    sides = classes(caches, is_replicated)
    if case.options.hybrid or len(sides) == 1:
        yield replace(case, topology=whole)
        return
    yield from (replace(case, topology=part_of(whole, side.__contains__)) for side in sides)
    with suppress(PlanRefused):
        topology = replace(whole, caches=tuple(promoted_apart(caches)))
        yield Case(topology=topology, options=replace(case.options, hybrid=True))


def _with_memory(random: Random, case: Case) -> Case:
    """One memory for all stages, or one for each, so that any stage may be the tightest."""
    options = replace(case.options, memory_bytes=2**62)
    plans = [reference_plan(case.topology, stage) for stage in each_stage(options)]
    memories = [
        max(1, memory_for(plan, random.choice((1, 2, 3))) + random.choice((0, 0, 5, 4097, -1)))
        for plan in plans
    ]
    options = replace(options, memory_bytes=max(memories))
    if options.pipeline and random.random() < 0.5:
        options = replace(options, pipeline=replace(options.pipeline, memory_bytes=tuple(memories)))
    return replace(case, options=options)
