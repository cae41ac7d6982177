"""Options, in vLLM's terms. A real `VllmConfig` needs a model and a device, so this stands in."""

import dataclasses
import sys
from types import SimpleNamespace
from typing import Any

from multikv_contract import BadInput, Options


class MissingSetting(BadInput, AttributeError):
    """vLLM read a setting that has no value here, and no default there."""


class StandIn(SimpleNamespace):
    """A setting that is not given has the default of vLLM's own class, named by `kind`."""

    def __getattr__(self, name: str) -> Any:
        real = getattr(sys.modules.get("vllm.config"), self.kind, None)
        field = getattr(real, "__dataclass_fields__", {}).get(name)
        default: Any = getattr(field, "default", dataclasses.MISSING)
        if hasattr(default, "is_required"):  # a pydantic field
            default = dataclasses.MISSING if default.is_required() else default.get_default()
        if default is dataclasses.MISSING:
            cause = f"vLLM reads {self.kind}.{name}, which the adapter's stand-in lacks"
            raise MissingSetting(cause, "--backend")
        return default


def engine_config(vllm: Any, options: Options, block_size: int | None = None) -> Any:
    """One device, no connector, and every reusable block cached, as the contract has it."""
    layout = {"block": vllm.KVCacheLayout.BLHNC, "layer": vllm.KVCacheLayout.LBHNC}[options.layout]
    return StandIn(
        kind="VllmConfig",
        model_config=StandIn(
            kind="ModelConfig",
            max_model_len=options.max_len,
            original_max_model_len=options.max_len,
            supports_kv_cache_grouping=False,
        ),
        cache_config=StandIn(
            kind="CacheConfig",
            block_size=block_size,
            get_resolved_kv_cache_layout=lambda: layout,
            enable_prefix_caching=options.prefix_caching,
            prefix_cache_retention_interval=None,
            enable_extensible_kv_cache=False,
        ),
        scheduler_config=StandIn(
            kind="SchedulerConfig", disable_hybrid_kv_cache_manager=not options.hybrid
        ),
        parallel_config=StandIn(kind="ParallelConfig"),
        attention_config=StandIn(kind="AttentionConfig"),
        max_in_flight_tokens=options.step_tokens,
        num_reprefillable_tokens=0,
    )


def retention(vllm: Any, keep: str, span: int | None, options: Options) -> Any:
    """The `ManagerConfig` of caches that keep this."""
    match keep:
        case "window":
            return vllm.SlidingWindowManager.config(sliding_window=span)
        case "chunk":
            return vllm.ChunkedLocalAttentionManager.config(attention_chunk_size=span)
        case "ring":
            return vllm.CircularBufferManager.config()
        case "state":
            return vllm.MambaManager.config(
                enable_prefix_caching=options.prefix_caching,
                num_speculative_blocks=options.draft_tokens,
                num_prefill_checkpoint_blocks=options.checkpoint_blocks,
                prefill_checkpoint_alignment=1 if options.checkpoint_blocks else None,
            )
    return vllm.FullAttentionManager.config()


def kept_by(vllm: Any, group: Any) -> tuple[Any, int | None]:
    """What a `KVCacheGroup` keeps, and its span."""
    params = group.manager_config.params
    for owner, keep, span in (
        (vllm.SlidingWindowManager, "window", getattr(params, "sliding_window", None)),
        (vllm.ChunkedLocalAttentionManager, "chunk", getattr(params, "attention_chunk_size", None)),
        (vllm.CircularBufferManager, "ring", None),
        (vllm.MambaManager, "state", None),
    ):
        if issubclass(group.manager_cls, owner):
            return keep, span
    return "all", None
