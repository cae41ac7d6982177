"""What vLLM states about itself in a trace's header."""

from dataclasses import replace
from typing import Any, Literal

from multikv_conformance.backends.vllm.groups import block_size
from multikv_contract import Options, Plan, Serving, trace
from multikv_reference import tracing
from multikv_reference.sizes import ceil_div


def vllm_header(
    config: Any, scheduler: Any, plan: Plan, options: Options, serving: Serving
) -> trace.Header:
    """Its rings hold only rows that are not yet compressed, so they start empty at a hit."""
    groups, caches = [], any(group.keep != "ring" for group in plan.groups)
    caches &= all((g.keep, g.span) != ("window", 1) for g in plan.groups)  # it reads no block
    caches &= "prompt_embeds" not in serving.settings  # they are in the key of every block
    for planned, group in zip(plan.groups, tracing.groups(plan, options), strict=True):
        size = block_size(planned, options)
        groups.append(
            replace(
                group,
                block_tokens=size,
                most_blocks=(group.most_blocks or 0)
                + _beyond_plan(config, options, group.keep, size),
                restarts=group.keep == "ring",
                reads_ahead=group.keep == "all" and config.num_hash_lookahead_tokens > 0,
            )
        )
    return trace.Header(
        pools=tracing.pools(plan),
        groups=tuple(groups),
        steps_in_flight=config.max_concurrent_batches,
        late_free=config.kv_transfer_config is not None,
        reuse=_reuse(config, scheduler, plan) if options.prefix_caching and caches else None,
    )


def _beyond_plan(config: Any, options: Options, keep: str, size: int) -> int:
    """The plan reserves nothing for lookahead, nor for the states of steps in flight.

    Under sparse retention a request also keeps its last state at the end of a block.
    """
    if keep == "state" and config.cache_config.enable_prefix_caching:
        sparse = config.cache_config.prefix_cache_retention_interval is not None
        steps, crossed = config.max_concurrent_batches, ceil_div(options.draft_tokens, size)
        return int((steps - 1) * (1 + options.checkpoint_blocks) + steps * crossed + sparse)
    return ceil_div(config.num_lookahead_tokens, size) if keep in ("window", "chunk") else 0


def _reuse(config: Any, scheduler: Any, plan: Plan) -> trace.Reuse:
    """As the help of `prefix_cache_retention_interval` has it."""
    keeps, unit = {g.keep for g in plan.groups}, config.cache_config.cache_hit_alignment_tokens
    sparse = config.cache_config.prefix_cache_retention_interval is not None
    kept: tuple[Literal["all", "prompt", "junction"], ...] = ("all",)
    if "state" in keeps or ("window" in keeps and sparse):
        diverges = scheduler.connector and scheduler.connector.supports_divergent_local_hybrid_hits
        is_even = "state" not in keeps or len({group.block_tokens for group in plan.groups}) == 1
        junctions = "all" in keeps and is_even and unit == scheduler.block_size and not diverges
        kept = ("prompt", "junction") if junctions else ("prompt",)
    ahead = config.num_hash_lookahead_tokens
    return trace.Reuse(unit, kept, ahead, lru=True, promised=True)
