"""How SGLang is launched for a case: its model's shape, its flags and its environment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from multikv_conformance.measures import pools_of
from multikv_contract import Options, Plan, Serving, Submit
from multikv_contract.workload import Setting
from multikv_reference.sizes import ceil_div, round_up

# Each is the field of `ServerArgs` with that name.
_FLAGS: dict[str, tuple[Setting, ...]] = {
    "schedule_policy": ("lpm", "lpm", "dfs-weight", "lof", "shortest-prefill-first"),
    "schedule_conservativeness": (0.0, 0.0, 0.3),
    "retraction_policy": ("priority",),
    "radix_eviction_policy": ("lfu", "slru", "priority", "state_cost"),
    "enable_mixed_chunk": (True,),
    "prefill_max_requests": (1, 2),
    "prefill_decode_interval": (1, 3),
    "mamba_max_states_per_path": (1, 2),
    "disable_priority_preemption": (True,),
}
# Each is that variable of its environment.
_VARIABLES: dict[str, tuple[Setting, ...]] = {
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": ("python",),
    "SGLANG_SWA_EVICTION_INTERVAL": (1, 16),
    "SGLANG_OPT_RELEASE_PREFILL_SWA": (True,),
    "SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS": (False,),
    "SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK": (True,),
    "SGLANG_DISABLE_OVERLAP_AFTER_PREFILL": (True,),
    "SGLANG_RETRACT_DECODE_STEPS": (0, 20),
    "SGLANG_TEST_MAMBA_LAZY_POOL_FULL": (True,),
    "SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT": (True,),
    "SGLANG_CHECK_KV_PAGE_INVARIANTS": (True,),
    "SGLANG_DEBUG_MEMORY_POOL": (True,),
}
SETTINGS: dict[str, tuple[Setting, ...]] = {
    **_FLAGS,
    **_VARIABLES,
    "page_size": (1,),
    "chunked_prefill": (False,),
    "mamba_radix_cache_strategy": ("no_buffer", "extra_buffer_lazy", "extra_buffer_lazy"),
    "state_chunk_pages": (2,),
    "track_chunks": (2, 3),
    "speculative_algorithm": ("NGRAM",),
    "window_pool": ("whole",),
    "session": ("plain", "radix"),
    "share_history": (True,),
    "salt_as": ("extra_key",),
    "gentle_reset": (True,),
    "shortest_track": (True,),
    "causal_media": (True,),
    "triton": ("unified", "unified", True, *[False] * 7),
    "SGLANG_TEST_RETRACT_INTERVAL": (3, 7),
    "hicache_write_policy": (
        "write_through",
        "write_back",
        "write_back",
        "write_through_selective",
    ),
    "hicache_ratio": (0.5, 1.0),
    "host_delay": (0, 5),
}
# For the workloads that run up to a limit.
TIGHT: dict[str, tuple[Setting, ...]] = {
    "SGLANG_INIT_NEW_TOKEN_RATIO": (0.1,),  # what a server that has run for a while comes to
    "exact_context": (True,),
    "window_pool": ("two windows", "two chunks"),
}
# SGLang's own checks, and defaults that would outlast these requests, scaled to them.
_ENVIRONMENT: dict[str, Setting] = {
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": True,
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": 1,
    "SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK": True,
    "SGLANG_ENABLE_RUNNING_REQS_CHECK": True,
    "SGLANG_SWA_EVICTION_INTERVAL": 4,
    "SGLANG_RETRACT_DECODE_STEPS": 2,
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
}
STATES = 5  # the most that SGLang reserves for a request
_RESERVED = 16  # tokens of a context that SGLang refuses to a prompt, or that sessions add


@dataclass(frozen=True)
class Shape:
    """The layers of a model. A window's `span` counts the token itself."""

    full: bool
    span: int | None
    state_chunk: int | None


@dataclass(frozen=True)
class Launch:
    """A variable of the `environment` that is None has SGLang's default."""

    shape: Shape
    flags: Mapping[str, Any]
    environment: Mapping[str, Setting | None]
    settings: Mapping[str, Setting]

    def streams(self, request: Submit) -> bool:
        """Whether its turns are a streaming session, which gives no logprobs of a prompt."""
        return bool(request.turns) and request.max_hit is None and "session" not in self.settings


def launch_of(plan: Plan, options: Options, serving: Serving) -> Launch:
    """SGLang has one pool for each kind of layer, so windows share the widest span."""
    settings, keeps = serving.settings, {group.keep for group in plan.groups}
    span = max((group.span or 0 for group in plan.groups), default=0) or None
    block, drafts = plan.groups[0].block_tokens, options.draft_tokens
    overlaps, full = serving.steps_in_flight > 1, keeps != {"window"}
    strategy = settings.get("mamba_radix_cache_strategy", "extra_buffer")
    unbuffered = "state" in keeps and strategy == "no_buffer"
    page = 1 if unbuffered or not full else int(settings.get("page_size", block))
    page = 1 if settings.get("triton") and page.bit_count() > 1 else page  # as its kernels need
    chunk = block * int(settings.get("state_chunk_pages", 1))
    shape = Shape(full, span and max(2, span), chunk if "state" in keeps else None)
    step = round_up(options.step_tokens // serving.steps_in_flight, shape.state_chunk or page)
    algorithm = settings.get("speculative_algorithm", "EAGLE")
    margin = _RESERVED + drafts
    if "exact_context" in settings:  # its tokenizer counts EAGLE's drafts as part of a request
        margin = drafts + 1 if drafts and algorithm == "EAGLE" else 0
    flags: dict[str, Any] = {
        "page_size": page,
        "context_length": options.max_len + margin,
        "chunked_prefill_size": step if settings.get("chunked_prefill", True) else -1,
        "max_prefill_tokens": step,
        "max_running_requests": serving.max_requests,
        "disable_radix_cache": not options.prefix_caching,
        "disable_overlap_schedule": unbuffered or not overlaps,
        "enable_streaming_session": full,
        "enable_session_radix_cache": settings.get("session") == "radix" and full,
        **{name: settings[name] for name in _FLAGS if name in settings},
    }
    if flags["enable_session_radix_cache"] and flags.get("radix_eviction_policy") == "state_cost":
        del flags["radix_eviction_policy"]
    if not options.prefix_caching:
        flags.pop("schedule_policy", None)
    if serving.priorities and flags.get("schedule_policy") != "dfs-weight":
        flags["enable_priority_scheduling"] = flags["schedule_low_priority_values_first"] = True
        flags["priority_scheduling_preemption_threshold"] = 0
    else:
        flags.pop("retraction_policy", None)
    is_hybrid = full and (shape.span or shape.state_chunk)
    if settings.get("triton"):
        flags["attention_backend"] = "triton"
    if settings.get("triton") == "unified" and is_hybrid and not drafts:
        flags["enable_unified_memory"] = True
    elif "hicache_write_policy" in settings and options.prefix_caching and full:
        flags["enable_hierarchical_cache"] = True
        flags["hicache_write_policy"] = settings["hicache_write_policy"]
        flags["hicache_ratio"] = settings.get("hicache_ratio", 2.0)
    if drafts:
        flags["speculative_algorithm"] = algorithm
        flags["speculative_num_steps"], flags["speculative_num_draft_tokens"] = drafts, drafts + 1
        flags["speculative_eagle_topk"] = 1
    if shape.state_chunk:
        is_lazy = strategy == "extra_buffer_lazy"
        flags["mamba_radix_cache_strategy"] = "extra_buffer" if is_lazy > overlaps else strategy
        flags["hybrid_cache_checkpoints_level"] = 3 if options.checkpoint_blocks else 2
        steps = 1 if "shortest_track" in settings else 2
        interval = chunk * int(settings.get("track_chunks", 1))
        flags["mamba_track_interval"] = round_up((drafts + 1) * steps, interval)
    variables = (*_VARIABLES, "SGLANG_INIT_NEW_TOKEN_RATIO")
    environment = dict.fromkeys(variables) | _ENVIRONMENT
    environment |= {name: settings[name] for name in variables if name in settings}
    if "enable_hierarchical_cache" not in flags:
        environment["SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT"] = None
    if not full:  # that check takes the slots behind a window, which stay in the row, for held
        environment["SGLANG_CHECK_KV_PAGE_INVARIANTS"] = None
    flags |= _pool_sizes(plan, shape, flags, environment, settings)
    settings = settings if full else {**settings, "session": "plain"}
    return Launch(shape, flags, environment, settings)


def has_tight_window(
    shape: Shape, flags: Mapping[str, Any], settings: Mapping[str, Setting]
) -> bool:
    """Without chunks a whole prompt must fit, and the unified pool has no part for windows."""
    is_asked = settings.get("window_pool") in TIGHT["window_pool"]
    is_apart = shape.full and bool(shape.span) and "enable_unified_memory" not in flags
    return is_asked and is_apart and flags["chunked_prefill_size"] > 0


def _pool_sizes(
    plan: Plan,
    shape: Shape,
    flags: Mapping[str, Any],
    environment: Mapping[str, Any],
    settings: Mapping[str, Setting],
) -> dict[str, Any]:
    """Each pool holds as many of the longest requests as the plan's does, and its spare blocks."""
    pool, page = pools_of(plan)[0], flags["page_size"]
    requests, spare = divmod(pool.num_blocks - 1, pool.need)
    requests, ahead = min(max(requests, 1), 16), 2 * flags.get("speculative_num_draft_tokens", 0)
    longest = round_up(flags["context_length"] + ahead, page) + page
    longest += page * ("exact_context" in settings)  # or it would cut the longest answers short
    tokens = requests * longest + spare * page
    sizes: dict[str, Any] = {"max_total_tokens": tokens}
    if shape.span and shape.full:
        step = flags["chunked_prefill_size"] if flags["chunked_prefill_size"] > 0 else longest
        late = environment["SGLANG_SWA_EVICTION_INTERVAL"] + ahead
        window = round_up(2 * shape.span + 2 * step + late, page) + 2 * page
        if has_tight_window(shape, flags, settings):
            chunks = 2 * (step + page) * (settings["window_pool"] == "two chunks")
            beside = max(max(shape.span, chunks) + ahead, late + 3 * page)
            window = round_up(shape.span + beside, page)
        # Rows behind the window that wait for a slow copy to the host cannot be evicted.
        waits = settings.get("host_delay") and "enable_hierarchical_cache" in flags
        keeps = environment["SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS"] is False
        is_whole = settings.get("window_pool") == "whole" or (waits and keeps)
        share = 1 if is_whole else (requests * window + spare * page) / tokens
        sizes["swa_full_tokens_ratio"] = min(1.0, share + 0.5 / tokens)
    if shape.state_chunk:
        sizes["max_mamba_cache_size"] = STATES * (requests + ceil_div(spare, 3)) + spare % 3
    return sizes
