"""What `plan`, `topology` and `diff` work on: a case, and how it was arrived at."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from multikv_conformance.measures import check_page_sizes
from multikv_contract import BadInput, Case, Options, Pipeline, Topology
from multikv_models.families.release import Release
from multikv_reference.ranks import even_layers

DEFAULT_MEMORY = 40 * 2**30
DEFAULT_MAX_LEN = 32768


@dataclass(frozen=True)
class Input:
    """A case to plan, and what was assumed to get it from a config.

    A config that vLLM serves has a `release`, whose capacity may differ by what is `unmodelled`.
    """

    case: Case
    assumptions: tuple[str, ...] = ()
    unmodelled: tuple[str, ...] = ()
    release: Release | None = None


def planned(topology: Topology, given: Mapping[str, Any], layers: int | None = None) -> Case:
    """The case with these settings. `layers` counts the model's, if some keep no cache."""
    check_page_sizes(topology)
    policy = given.get("policy", "vllm" if topology.groups is None else "published")
    if policy == "published" and topology.groups is None:
        raise BadInput("is needed by --policy published; try --policy vllm", "groups")
    if given.get("max_len", 1) < 1:
        raise BadInput("can be auto only for a config under engine vllm", "--max-model-len")
    values = {
        "policy": policy,
        "layout": "pools" if policy == "published" else "block",
        "memory_bytes": DEFAULT_MEMORY,
        "max_len": DEFAULT_MAX_LEN,
    } | {each.name: given[each.name] for each in fields(Options) if each.name in given}
    values["dcp_size"] = given.get("dcp", values.get("dcp_size", 1))
    values["pipeline"] = _pipeline(topology, given, layers)
    return Case(topology=topology, options=Options(**values))


def _pipeline(topology: Topology, given: Mapping[str, Any], layers: int | None) -> Pipeline | None:
    pipeline: Pipeline | None = given.get("pipeline")
    if stages := given.get("pipeline_parallel_size"):
        layers = layers or 1 + max((c.layer for c in topology.caches if not c.draft), default=0)
        if stages > layers:
            raise BadInput(f"is more than the model's {layers} layers", "--pipeline-parallel-size")
        memories = given.get("stage_memories", ())
        own = memories if len(memories) == stages and len(set(memories)) > 1 else None
        pipeline = (
            Pipeline(layers=even_layers(layers, stages), memory_bytes=own) if stages > 1 else None
        )
    last = len(pipeline.layers) - 1 if pipeline else 0
    if given.get("stage", 0) > last:
        raise BadInput(f"is {given['stage']}, and the last stage is {last}", "--stage")
    return pipeline and replace(pipeline, stage=given.get("stage", pipeline.stage))
