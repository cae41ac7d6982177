"""From a config and what was stated to a case, with vLLM's own default for all the rest."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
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
from multikv_models.families.release import MODELLED
from multikv_models.source import Source
from multikv_optimized import OptimizedBackend

_DECLARED = (
    *("engine", "tp", "dcp", "kv_dtype", "draft_tokens", "block_tokens", "prefix_caching"),
    *("vllm_version", "gpu", "dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype"),
)


_VLLM_ONLY = (
    *("vllm_version", "gpu", "num_gpu_blocks_override", "max_num_batched_tokens", "max_num_seqs"),
    *("performance_mode", "async_scheduling", "async_scheduling_depth", "enable_chunked_prefill"),
)


def from_config(source: Source, stated: Stated) -> Input:
    speculation = read_speculation(stated)
    engine = "vllm.cpp" if stated.values.get("policy") == "published" else "vllm"
    given = {"engine": engine, **stated.values, "draft_tokens": speculation.tokens}
    if given["engine"] != "vllm":
        for key in filter(given.__contains__, _VLLM_ONLY):
            raise BadInput("applies only to --engine vllm", stated.flag(key))
        if speculation.drafter:
            raise BadInput("with a separate drafter needs --engine vllm", "--speculative-config")
    config = _overridden(source.fields, given.get("hf_overrides", {}))
    asked = {key: given[key] for key in _DECLARED if key in given}
    try:
        name = printable(source.name) or "model"
        declaration, declared = declare_served(config, name, asked, speculation.drafter)
    except BadInput as error:
        ours = error.field in stated.flags or error.field not in config
        if error.field in _DECLARED and ours and not error.file:
            raise BadInput(error.cause, stated.flag(error.field)) from None
        raise
    layers = language_model(config).number("num_hidden_layers", _layers(declaration))
    case_of = partial(planned, declaration.topology, layers=layers)
    caching = declaration.prefix_caching
    values = {"checkpoint_blocks": declaration.checkpoint_blocks * caching} | given
    values["prefix_caching"] = caching
    assumed = [*source.assumptions, *declaration.assumptions]
    assumed.append(f"the model's own limit is {declaration.max_len:,} tokens")
    if given["engine"] != "vllm":
        values.setdefault("max_len", min(declaration.max_len, DEFAULT_MAX_LEN))
        return Input(case_of(values), tuple(assumed))
    release = declared.serving.release
    if given.get("max_len", AUTO) == AUTO:
        values["max_len"] = min(declaration.max_len, MAX_TOKENS)
    if "step_tokens" not in given:
        batch = batch_tokens(given, declared, values["max_len"])
        steps = batches(given, release, speculation.allows_async(release))
        values["step_tokens"] = min(batch * steps, MAX_TOKENS)
        assumed.append(f"tokens in flight: {steps} x max-num-batched-tokens {batch:,}")
    if not caching and "prefix_caching" not in given:
        assumed.append("prefix caching off: this release's default for a model with states")
    if values.get("policy", "vllm") == "vllm":
        values.setdefault("layout", declaration.layout)
    layout = given["layout"] if given.get("layout") in ("block", "layer") else declaration.layout

    def sizing() -> Sizing:
        """Under any policy, the memory and the length are those that vLLM's would find."""
        served = case_of(values | {"policy": "vllm", "layout": layout})
        return Sizing.of(OptimizedBackend(), served, release)

    with suppress(PlanRefused):  # the plan itself will say why
        if {"num_gpu_blocks_override", "memory_after_block_0"} & given.keys():
            values |= _memory_in_blocks(sizing(), given)
        if "memory_bytes" not in values:
            assumed.append(f"memory {DEFAULT_MEMORY >> 30} GiB: give --memory or --log for yours")
        fitted = given.get("max_len", AUTO) == AUTO
        if fitted and 0 < (longest := sizing().longest()) < values["max_len"]:
            values["max_len"] = longest
            why = "" if "max_len" in given else "; without that flag vLLM would refuse to start"
            assumed.append(
                f"max-len {longest:,}: the longest that fits, as --max-model-len auto{why}"
            )
    case = case_of(values)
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


def _memory_in_blocks(sizing: Sizing, given: Mapping[str, Any]) -> dict[str, Any]:
    """Each stage's memory, from a number of blocks, or from what is left after block 0."""
    if blocks := given.get("num_gpu_blocks_override"):
        memories = [min(blocks * width, MAX_INTEGER) or 1 for width in sizing.block_bytes()]
    else:
        memories = [given["memory_bytes"] + sizing.held_back(plan) for plan in sizing.plans]
    return {"memory_bytes": memories[0], "stage_memories": tuple(memories)}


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
