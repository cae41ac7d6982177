"""From a config and what was stated to a case, with vLLM's own default for all the rest."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from multikv_cli.launch.flags import AUTO, Stated
from multikv_cli.launch.in_flight import batch_tokens, batches
from multikv_cli.launch.sizing import Sizing
from multikv_cli.launch.speculation import Speculation, read_speculation
from multikv_cli.subject import DEFAULT_MAX_LEN, DEFAULT_MEMORY, Input, planned
from multikv_conformance.verdict.words import printable
from multikv_contract import BadInput, Case, KvCache, PlanRefused
from multikv_contract.limits import MAX_INTEGER, MAX_TOKENS
from multikv_models.declare import Declaration, declare_served, language_model
from multikv_models.drafter import PROJECTING
from multikv_models.families.declared import Declared
from multikv_models.families.release import MODELLED, Release
from multikv_models.source import Source
from multikv_optimized import OptimizedBackend

_DECLARED = (
    *("engine", "tp", "dcp", "kv_dtype", "draft_tokens", "block_tokens", "prefix_caching"),
    *("vllm_version", "gpu", "dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype"),
)


def from_config(source: Source, stated: Stated) -> Input:
    speculation = read_speculation(stated)
    engine = "vllm.cpp" if stated.values.get("policy") == "published" else "vllm"
    given = {"engine": engine, **stated.values, "draft_tokens": speculation.tokens}
    if speculation.drafter and given["engine"] != "vllm":
        raise BadInput("with a separate drafter needs --engine vllm", "--speculative-config")
    config = _overridden(source.fields, given.get("hf_overrides", {}))
    asked = {key: given[key] for key in _DECLARED if key in given}
    try:
        name = printable(source.name) or "model"
        declaration, declared = declare_served(config, name, asked, speculation.drafter)
    except BadInput as error:
        if error.field in _DECLARED and (error.field in stated.flags or error.field not in config):
            raise BadInput(error.cause, stated.flag(error.field)) from None
        raise
    caching = declaration.prefix_caching
    defaults = {
        "prefix_caching": caching,
        "checkpoint_blocks": declaration.checkpoint_blocks * caching,
    }
    layers = language_model(config).number("num_hidden_layers", _layers(declaration))
    assumed = [*source.assumptions, *declaration.assumptions]
    assumed.append(f"the model's own limit is {declaration.max_len:,} tokens")
    if given["engine"] != "vllm":
        defaults["max_len"] = min(declaration.max_len, DEFAULT_MAX_LEN)
        return Input(planned(declaration.topology, defaults | given, layers), tuple(assumed))
    release, values = declared.serving.release, defaults | given
    if given.get("max_len", AUTO) == AUTO:
        values["max_len"] = min(declaration.max_len, MAX_TOKENS)
    if "step_tokens" not in given:
        batch = batch_tokens(given, declared, values["max_len"])
        steps = batches(given, release, speculation.allows_async(release))
        values["step_tokens"] = min(batch * steps, MAX_TOKENS)
        assumed.append(f"tokens in flight: {steps} x max-num-batched-tokens {batch:,}")
    if not caching and "prefix_caching" not in given:
        assumed.append("prefix caching off: this release's default for a model with states")
    served = planned(
        declaration.topology, {"layout": declaration.layout, **values, "policy": "vllm"}, layers
    )
    with suppress(PlanRefused):  # the plan itself will say why
        values |= _from_blocks(served, given, release, assumed)
    if values.get("policy", "vllm") == "vllm":
        values.setdefault("layout", declaration.layout)
    case = planned(declaration.topology, values, layers)
    unmodelled = [*declaration.unmodelled, *_unmodelled(case, declared, speculation)]
    return Input(case, tuple(assumed), tuple(unmodelled), release)


def _overridden(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM updates a nested config, and replaces any other field."""
    merged = {**fields, **overrides}
    if isinstance(fields.get("text_config"), dict) and isinstance(merged["text_config"], dict):
        merged["text_config"] = fields["text_config"] | merged["text_config"]
    return merged


def _layers(declaration: Declaration) -> int:
    return 1 + max(cache.layer for cache in declaration.topology.caches if not cache.draft)


def _from_blocks(
    case: Case, given: Mapping[str, Any], release: Release, assumed: list[str]
) -> dict[str, Any]:
    """The memory and the length, where they follow from the size of a block."""
    counted = "num_gpu_blocks_override" in given or "memory_after_block_0" in given
    unstated = not counted and "memory_bytes" not in given
    fitted = given.get("max_len") == AUTO or (unstated and "max_len" not in given)
    found: dict[str, Any] = {}
    if unstated:
        assumed.append(f"memory {DEFAULT_MEMORY >> 30} GiB: give --memory or --log for yours")
    if not (counted or fitted) or case.options.layout == "pools":
        return {"max_len": case.options.max_len}
    sizing = Sizing.of(OptimizedBackend(), case, release)
    if counted:
        if blocks := given.get("num_gpu_blocks_override"):
            memories = [min(blocks * width, MAX_INTEGER) or 1 for width in sizing.block_bytes()]
        else:
            memories = [given["memory_bytes"] + sizing.held_back(plan) for plan in sizing.plans]
        found = {"memory_bytes": memories[0], "stage_memories": tuple(memories)}
        pipeline = case.options.pipeline and replace(
            case.options.pipeline, memory_bytes=tuple(memories)
        )
        options = replace(case.options, memory_bytes=memories[0], pipeline=pipeline)
        sizing = replace(sizing, case=replace(case, options=options))
    if fitted and 0 < (longest := sizing.longest()) < case.options.max_len:
        assumed.append(f"max-len {longest:,}: the longest that fits, as with --max-model-len auto")
        found["max_len"] = longest
    return found


def _unmodelled(case: Case, declared: Declared, speculation: Speculation) -> Iterator[str]:
    release, drafter = declared.serving.release, speculation.drafter
    caches = case.topology.caches
    windows = [cache for cache in caches if getattr(cache, "span", None)]
    if release.caveat:
        yield release.caveat
    if release.minor < MODELLED and len({(type(c), getattr(c, "span", 0)) for c in caches}) > 1:
        yield f"the groups are those of 0.{MODELLED}.0, and {release.name} may group otherwise"
    pipelined = case.options.pipeline and release.has("tokens in flight")
    if windows and pipelined and not release.has("a pipeline one step ahead"):
        yield "with its V2 model runner, this release has one more step in flight"
    drafts_windows = any(cache.draft and isinstance(cache, KvCache) for cache in windows)
    if drafter and drafter.method in PROJECTING and drafts_windows:
        yield "vLLM reserves fewer blocks for this drafter's windows, so its capacity is larger"
