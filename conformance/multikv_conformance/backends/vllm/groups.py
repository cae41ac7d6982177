"""A plan's groups in vLLM's types. Scheduling looks at no page, so each page is the least."""

from typing import Any

from multikv_conformance.backends.vllm.settings import retention
from multikv_contract import Group, Options, Plan, StateCache, Topology, Unsupported


def cache_config(vllm: Any, config: Any, topology: Topology, plan: Plan, options: Options) -> Any:
    """The `KVCacheConfig`. It sets the block sizes of `config`, as vLLM's engine core does."""
    if plan.num_blocks is None:
        raise Unsupported("vLLM has one pool for all groups")
    if not all(group.caches and group.shards in (None, 1) for group in plan.groups):
        raise Unsupported("vLLM's scheduler is not run on a stage's empty group, or on shards")
    groups = [_group(vllm, topology, group, options) for group in plan.groups]
    states = {block_size(group, options) for group in plan.groups if group.keep == "state"}
    if len(states) > 1:
        raise Unsupported("vLLM has one block size for all states")
    cacheable = [group for group in plan.groups if group.keep != "ring"] or plan.groups
    config.cache_config.block_size = min(block_size(group, options) for group in cacheable)
    config.cache_config.mamba_block_size = min(states, default=None)
    return vllm.KVCacheConfig(
        num_blocks=plan.num_blocks,
        kv_cache_tensors=[],
        kv_cache_groups=groups,
        prefix_cache_retention_interval=config.cache_config.prefix_cache_retention_interval,
    )


def block_size(group: Group, options: Options) -> int:
    """Without prefix caching, vLLM makes one block of states span a request."""
    spans = group.keep == "state" and not options.prefix_caching
    return options.max_len if spans else group.block_tokens


def _group(vllm: Any, topology: Topology, group: Group, options: Options) -> Any:
    import torch

    first = next(cache for cache in topology.caches if cache.name == group.caches[0])
    fields: dict[str, Any] = {"block_size": block_size(group, options)}
    if isinstance(first, StateCache):
        fields |= {"shapes": ((1,),), "dtypes": (torch.uint8,)}
    else:
        fields |= {"num_kv_heads": 1, "head_size": 1, "dtype": getattr(torch, first.dtype)}
    if not vllm.plans:
        return vllm.KVCacheGroupSpec(
            [first.name], _spec_with_retention(vllm, group, options, fields)
        )
    spec = (vllm.MambaSpec if group.keep == "state" else vllm.AttentionSpec)(**fields)
    layer = vllm.KVCacheLayerConfig(retention(vllm, group.keep, group.span, options), spec)
    return vllm.KVCacheGroup.from_layers({first.name: layer})


def _spec_with_retention(vllm: Any, group: Group, options: Options, fields: dict[str, Any]) -> Any:
    """Before 0.35.0 a spec's class said what it keeps."""
    match group.keep:
        case "window":
            return vllm.SlidingWindowSpec(sliding_window=group.span, **fields)
        case "chunk":
            return vllm.ChunkedLocalAttentionSpec(attention_chunk_size=group.span, **fields)
        case "ring":
            return vllm.CircularBufferSpec(**fields)
        case "state":
            return vllm.MambaSpec(
                mamba_cache_mode="align" if options.prefix_caching else "none",
                num_speculative_blocks=options.draft_tokens,
                num_prefill_checkpoint_blocks=options.checkpoint_blocks,
                prefill_checkpoint_alignment=1 if options.checkpoint_blocks else None,
                **fields,
            )
    return vllm.FullAttentionSpec(**fields)
