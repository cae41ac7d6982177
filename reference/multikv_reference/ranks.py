"""Pipeline stages: which caches, and how much memory, each one has."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from multikv_contract import Cache, Options


def even_layers(layers: int, stages: int) -> tuple[int, ...]:
    """vLLM's default partition. Layers left over go one each to the stages before the last.

    >>> even_layers(10, 4)
    (2, 3, 3, 2)
    """
    counts = [layers // stages] * stages
    for extra in range(layers % stages):
        counts[stages - 2 - extra] += 1
    return tuple(counts)


def each_stage(options: Options) -> list[Options]:
    """The options of every stage. Without a pipeline there is one stage."""
    pipeline = options.pipeline
    if pipeline is None:
        return [options]
    stages = range(len(pipeline.layers))
    return [replace(options, pipeline=replace(pipeline, stage=stage)) for stage in stages]


def stage_caches(caches: Iterable[Cache], options: Options) -> list[Cache]:
    """Those of this stage's layers. The last stage has any further layers, and the draft model."""
    if options.pipeline is None:
        return list(caches)
    layers, stage = options.pipeline.layers, options.pipeline.stage
    first, end = sum(layers[:stage]), sum(layers[: stage + 1])
    if stage == len(layers) - 1:
        return [cache for cache in caches if cache.draft or first <= cache.layer]
    return [cache for cache in caches if not cache.draft and first <= cache.layer < end]


def in_stage_order(caches: Sequence[Cache], options: Options) -> list[Cache]:
    """The order in which a policy meets the caches: vLLM gathers them from stage after stage."""
    return [cache for stage in each_stage(options) for cache in stage_caches(caches, stage)]


def stage_memory(options: Options) -> int:
    if options.pipeline is None or options.pipeline.memory_bytes is None:
        return options.memory_bytes
    return options.pipeline.memory_bytes[options.pipeline.stage]
