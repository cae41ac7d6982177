"""A real `VllmConfig` for a scheduler. Only the model and its drafter are stand-ins."""

import dataclasses
from copy import copy
from functools import cache
from math import gcd, lcm
from types import SimpleNamespace
from typing import Any

from multikv_conformance.backends.vllm.settings import StandIn
from multikv_contract import Options, Plan, Serving, Unsupported
from multikv_contract.workload import Setting

# The values that workloads try besides the default. These go to vLLM's class as they are.
_FIELDS: dict[str, dict[str, tuple[Setting, ...]]] = {
    "SchedulerConfig": {
        "long_prefill_token_threshold": (4, 7, 16),
        "long_prefill_token_threshold_adaptive": (True,),
        "scheduler_reserve_full_isl": (False,),
        "watermark": (0.1, 0.3),
        "max_num_active_seqs": (1, 2),
        "max_num_inflight_kv_loads": (1, 2),
        "max_async_kv_loads_per_step": (1,),
        "cache_aware_admission_window": (4,),
        "cache_aware_admission_threshold": (0.0,),
        "pp_microbatch_min_tokens": (4,),
    },
    "CacheConfig": {
        "prefix_caching_hash_algo": ("sha256_cbor",),
        "enable_mamba_shared_prefix_checkpoint": (True,),
    },
    "KVTransferConfig": {"kv_load_failure_policy": ("recompute",), "kv_role": ("kv_consumer",)},
    "LoRAConfig": {"max_loras": (2, 4)},
}
# And these stand for a setting whose valid values depend on the case. docs/vllm.md has them.
_OURS: dict[str, tuple[Setting, ...]] = {
    "retention": ("dense", "dense", "periodic"),
    "half_match_unit": (True,),
    "pipeline": (True,),
    "whole_prefills": (True,),
    "whole_media": (True,),
    "throttle_prefills": (True,),
    "drafter": ("draft_model", "multi_module_mtp"),
    "dynamic_drafts": (True,),
    "prompt_embeds": (True,),
    "queue_turns": (True,),
    "gentle_reset": (True,),
    "connector": ("prefill_decode", "prefill_decode", "synchronous"),
    "slow_lookup": (True,),
    "kv_events": (True,),
}
_OF_THE_DRAFTER = (
    *("num_speculative_tokens", "num_scheduled_spec_tokens", "num_lookahead_tokens"),
    *("num_prefill_lookahead_tokens", "num_hash_lookahead_tokens"),
)


def settings_of(vllm: Any) -> dict[str, tuple[Setting, ...]]:
    """Those that this vLLM has."""
    found: dict[str, tuple[Setting, ...]] = {}
    for kind, values in _FIELDS.items():
        found |= having(getattr(vllm, kind), values)
    return found | _OURS


def scheduler_config(vllm: Any, plan: Plan, options: Options, serving: Serving) -> Any:
    """`step_tokens` is shared by the steps in flight, as the plan assumes."""
    given, keeps = serving.settings, {group.keep for group in plan.groups}
    stages = 2 if given.get("pipeline") and serving.steps_in_flight > 1 else 1
    depth, budget = (
        serving.steps_in_flight - stages + 1,
        options.step_tokens // serving.steps_in_flight,
    )
    if stages > 1 and depth == 1 and options.draft_tokens:  # vLLM drafts there only if async
        stages, depth = 1, 2
    if budget <= max(serving.lookahead, options.draft_tokens):
        raise Unsupported("vLLM needs a step with room for a token and its drafts or lookahead")

    def made(kind: str, **fields: Any) -> Any:
        chosen = {name: given[name] for name in _FIELDS[kind] if name in given}
        return getattr(vllm, kind)(**having(getattr(vllm, kind), fields | chosen))

    config = copy(_defaults(vllm.VllmConfig))
    config.model_config = _model(options)
    config.parallel_config = copy(config.parallel_config)
    config.parallel_config.pipeline_parallel_size = stages
    splits = "state" in keeps and options.prefix_caching  # then vLLM insists on chunks
    config.scheduler_config = made(
        "SchedulerConfig",
        max_model_len=options.max_len,
        is_encoder_decoder=False,
        max_num_seqs=min(serving.max_requests, budget),
        max_num_batched_tokens=budget,
        policy="priority" if serving.priorities else "fcfs",
        async_scheduling=depth > 1,
        async_scheduling_depth=max(depth, 2),
        enable_chunked_prefill=splits or budget <= options.max_len or "whole_prefills" not in given,
        disable_chunked_mm_input="whole_media" in given
        and not splits
        and _fits_media(budget, given),
    )
    config.cache_config = made(
        "CacheConfig",
        enable_prefix_caching=options.prefix_caching,
        mamba_cache_mode="align" if splits else "none",
        **_block_settings(plan, given, splits),
    )
    config.cache_config.num_gpu_blocks = plan.num_blocks
    config.lora_config = made("LoRAConfig")
    if serving.transfers:
        config.kv_transfer_config = made(
            "KVTransferConfig",
            kv_connector="StandInConnector",
            kv_connector_module_path=f"{__package__}.connector",
            kv_connector_extra_config=dict(given),
            kv_role="kv_both",
            kv_buffer_device="cpu",
        )
    if "kv_events" in given:
        config.kv_events_config = vllm.KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    _add_drafter(config, options, serving, windows="window" in keeps)
    return config


def _fits_media(budget: int, given: dict[str, Setting]) -> bool:
    return budget >= 12 and "long_prefill_token_threshold" not in given


def _block_settings(plan: Plan, given: dict[str, Setting], splits: bool) -> dict[str, Any]:
    sizes = [group.block_tokens for group in plan.groups if group.keep != "ring"] or [1]
    keeps, fields = {group.keep for group in plan.groups}, dict[str, Any]()
    if "retention" in given and keeps & {"window", "state"}:
        period = 2 * lcm(*(group.block_tokens for group in plan.groups))
        is_periodic = given["retention"] == "periodic" and (splits or "state" not in keeps)
        fields["prefix_cache_retention_interval"] = period if is_periodic else None
    if "half_match_unit" in given and splits and keeps - {"ring"} == {"all", "state"}:
        fields["prefix_match_unit"] = gcd(*sizes) // (2 - gcd(*sizes) % 2)
    return fields


def _add_drafter(config: Any, options: Options, serving: Serving, *, windows: bool) -> None:
    """Without lookahead it is an n-gram proposer, and by default otherwise EAGLE or MTP."""
    drafts, drafter = options.draft_tokens, serving.settings.get("drafter", "eagle")
    ahead = int(serving.lookahead > 0 and drafter != "draft_model")
    if ahead and drafter == "multi_module_mtp" and not windows:  # their plan would differ
        ahead = drafts
    hashed = ahead * (options.prefix_caching or serving.transfers)
    values = drafts, drafts, serving.lookahead, ahead, hashed
    vars(config).update(zip(_OF_THE_DRAFTER, values, strict=True))
    if drafts:
        by_batch = [(1, 1, drafts), (2, 2, 1), (3, 2**16, 0)]
        config.speculative_config = StandIn(
            kind="SpeculativeConfig",
            num_speculative_tokens=drafts,
            num_speculative_tokens_per_batch_size=by_batch * ("dynamic_drafts" in serving.settings),
            max_num_new_slots_for_drafting=int(serving.lookahead > 0 and not ahead),
            uses_target_hidden_states=bool(ahead),
            **dict.fromkeys(
                ("use_eagle", "use_eagle_block_drop", "needs_eagle_block_drop"), lambda: bool(ahead)
            ),
        )


def _model(options: Options) -> Any:
    return StandIn(
        kind="ModelConfig",
        max_model_len=options.max_len,
        runner_type="generate",
        supports_multimodal_inputs=True,
        is_multimodal_model=True,
        multimodal_config=None,
        skip_tokenizer_init=True,
        **dict.fromkeys(("uses_mrope", "uses_xdrope", "is_encoder_decoder", "is_diffusion"), False),
    )


def media_budget(config: Any, *_: object) -> Any:
    """In place of `MultiModalBudget`, which loads the model's processor."""
    tokens = config.model_config.max_model_len
    return SimpleNamespace(encoder_compute_budget=tokens, encoder_cache_size=16 * tokens)


def having(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Those of the values for which this dataclass of vLLM's has a field."""
    return {name: value for name, value in values.items() if name in kind.__dataclass_fields__}


@cache
def _defaults(kind: Any) -> Any:
    """Every default of `VllmConfig`, without its validation, which needs a model and a device."""
    shadowed = dict.fromkeys(_OF_THE_DRAFTER, 0) | {"use_v2_model_runner": True}
    config: Any = object.__new__(type("Config", (kind,), shadowed))
    for field in dataclasses.fields(kind):
        default: Any = field.default
        if field.name in ("device_config", "scheduler_config", "cache_config"):
            continue
        if hasattr(default, "get_default"):  # a pydantic field
            default = default.get_default(call_default_factory=True)
        elif callable(field.default_factory):
            default = field.default_factory()
        setattr(config, field.name, default)
    return config
