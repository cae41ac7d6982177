"""The plan level: a topology goes to vLLM's planner, and its answer comes back unjudged."""

import traceback
from importlib import import_module
from typing import Any
from unittest.mock import patch

from multikv_conformance.backends.vllm.settings import (
    MissingSetting,
    engine_config,
    kept_by,
    retention,
)
from multikv_contract import (
    Cache,
    Group,
    IncompatiblePages,
    KvCache,
    Options,
    OutOfMemory,
    Page,
    Plan,
    PlanRefused,
    StateCache,
    Topology,
    Unsupported,
)
from multikv_reference.ranks import each_stage, stage_caches, stage_memory


def vllm_plan(vllm: Any, topology: Topology, options: Options) -> Plan:
    """vLLM refuses with `ValueError` or `NotImplementedError`. Anything else is passed on."""
    if options.policy not in ("published", "vllm") or options.layout == "pools":
        raise Unsupported("vLLM has the policies published and vllm, and layouts block and layer")
    config, stages = engine_config(vllm, options), each_stage(options)
    config.parallel_config.pipeline_parallel_size = len(stages)
    config.parallel_config.tensor_parallel_size = options.dcp_size  # DCP reuses its ranks
    config.parallel_config.decode_context_parallel_size = options.dcp_size
    layers = {cache.name: layer_config(vllm, cache, options) for cache in topology.caches}
    workers, memories = [], []
    for stage in stages:
        own = {cache.name: layers[cache.name] for cache in stage_caches(topology.caches, stage)}
        workers += [own] * options.dcp_size
        memories += [stage_memory(stage)] * options.dcp_size
    # The platform would choose the builder, and finding the platform probes for devices.
    builder = {"get_kv_cache_config_builder": lambda _: vllm.DefaultKVCacheConfigBuilder()}
    with patch.dict(vllm.get_kv_cache_configs.__globals__, builder):
        groups = _groups(vllm, config, workers, topology, options)
        try:
            placed = vllm.get_kv_cache_configs(config, workers, memories, groups)
        except (ValueError, AssertionError) as error:
            if refusal := _refusal(error):
                raise refusal(f"vLLM: {str(error).split('. ')[0]}") from None
            raise
    return _plan(vllm, config, placed[stages.index(options) * options.dcp_size], options)


def _refusal(error: Exception) -> type[PlanRefused] | None:
    """What an error of `get_kv_cache_configs` means, if vLLM raised it on purpose."""
    if isinstance(error, AssertionError):
        return IncompatiblePages if "DCP not support" in str(error) else None
    if isinstance(error, MissingSetting):
        return None
    if traceback.extract_tb(error.__traceback__)[-1].name == "validate_kv_cache_layout":
        return IncompatiblePages
    return OutOfMemory if "memory" in str(error) else None


def probe_settings(vllm: Any) -> None:
    """Plans once, so that a setting that this vLLM misses refuses the backend at the start."""
    cache = KvCache(name="probe", layer=0, block_tokens=1, heads=1, key_dim=1, dtype="uint8")
    options = Options(policy="vllm", layout="block", memory_bytes=4, max_len=1)
    try:
        vllm_plan(vllm, Topology(name="probe", caches=(cache,)), options)
    except MissingSetting:
        raise
    except Exception:
        return  # any other failure is for the suite to report


def layer_config(vllm: Any, cache: Cache, options: Options) -> Any:
    import torch

    fields: dict[str, Any] = {
        "block_size": cache.block_tokens,
        "page_size_padded": cache.page_bytes,
        "block_stride_alignment": cache.stride_align if cache.stride_align > 1 else None,
    }
    if isinstance(cache, StateCache):
        kept = retention(vllm, "state", None, options)
        spec = vllm.MambaSpec(
            shapes=tuple(tensor.shape for tensor in cache.tensors),
            dtypes=tuple(getattr(torch, tensor.dtype) for tensor in cache.tensors),
            **fields,
        )
        return vllm.KVCacheLayerConfig(kept, spec, is_draft=cache.draft)
    fields |= {
        "dtype": getattr(torch, cache.dtype),
        "tokens_per_state": cache.tokens_per_row,
        "state_content_bytes": cache.row_bytes,
    }
    if cache.replicated:
        fields["dcp_sharded"] = False
    if isinstance(cache, KvCache):
        spec = vllm.AttentionSpec(
            num_kv_heads=cache.heads, head_size=cache.key_dim, head_size_v=cache.value_dim, **fields
        )
    else:
        alignment = cache.page_align if cache.page_align > 1 else None
        spec = vllm.MLAAttentionSpec(
            num_kv_heads=1, head_size=cache.dim, alignment=alignment, **fields
        )
    kept = retention(vllm, cache.keep, cache.span, options)
    return vllm.KVCacheLayerConfig(kept, spec, is_draft=cache.draft)


def _groups(
    vllm: Any, config: Any, workers: list[dict[str, Any]], topology: Topology, options: Options
) -> Any:
    try:
        if options.policy == "vllm":
            groups = vllm.get_global_kv_cache_groups(config, workers)
        else:
            layers = {name: layer for worker in workers for name, layer in worker.items()}
            published = [{name: layers[name] for name in names} for names in topology.groups or ()]
            if not all(map(vllm.can_share_block_table, published)):
                raise ValueError("the members of a published group cannot share a block table")
            groups = [vllm.KVCacheGroup.from_layers(members) for members in published]
        if options.pipeline is None:  # stages are validated one by one, as they are placed
            layout = config.cache_config.get_resolved_kv_cache_layout()
            vllm.validate_kv_cache_layout(layout, groups)
    except MissingSetting:
        raise
    except (ValueError, NotImplementedError) as error:
        raise IncompatiblePages(f"vLLM: {error}") from None
    return groups


def _plan(vllm: Any, config: Any, placed: Any, options: Options) -> Plan:
    places = {
        name: (tensor.offset + number * tensor.layer_stride, tensor.block_stride)
        for tensor in placed.kv_cache_tensors
        for number, name in enumerate(tensor.layers)
    }
    groups, pages = [], {}
    for group in placed.kv_cache_groups:
        keep, span = kept_by(vllm, group)
        groups.append(
            Group(
                caches=tuple(group.layer_names),
                keep=keep,
                span=span,
                block_tokens=group.block_size,
                blocks_per_request=group.max_allocated_blocks_per_request(config),
                shards=_shards(group, options.dcp_size) if options.dcp_size > 1 else None,
            )
        )
        for name, spec in group.kv_cache_specs.items():
            offset, stride = places[name]
            pages[name] = Page(offset=offset, stride=stride, bytes=spec.page_size_bytes)
    return Plan(
        groups=tuple(groups),
        block_bytes=sum(tensor.size for tensor in placed.kv_cache_tensors[:1]) // placed.num_blocks,
        num_blocks=placed.num_blocks,
        capacity_tokens=vllm.get_kv_cache_capacity(config, placed)[0],
        pages=pages,
    )


def _shards(group: Any, dcp_size: int) -> int:
    """The scheduler's block over the worker's."""
    scheduled = import_module("vllm.v1.core.kv_cache_utils").resolve_dcp_kv_block_size
    return int(scheduled(group, dcp_size) // group.block_size)
