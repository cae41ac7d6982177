"""Finding what the adapter needs in whichever vLLM Python imports. No version is checked.

Only the planner's and the scheduler's modules are imported: those of models probe for kernels, and
some of those probes use the network.
"""

import inspect
import logging
import os
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

from multikv_conformance.backends.vllm import device
from multikv_contract import BadInput

# The modules to look in, and the names to find there. After a name stand the members that it
# must have (.member) and the keywords that it must take (keyword=).
_NEEDED = {
    ("config",): (
        *("VllmConfig .max_concurrent_batches", "SchedulerConfig", "CacheConfig", "LoRAConfig"),
        *("KVTransferConfig", "KVEventsConfig"),
    ),
    ("v1.kv_cache_interface",): ("MambaSpec", "KVCacheConfig prefix_cache_retention_interval="),
    ("v1.core.kv_cache_planning", "v1.core.kv_cache_utils"): (
        "resolve_kv_cache_block_sizes",
        "resolve_cache_hit_alignment_tokens",
        "get_request_block_hasher",
        "init_none_hash",
    ),
    ("v1.core.sched.scheduler",): (
        "Scheduler block_size= hash_block_size= .add_request .finish_requests .schedule"
        " .update_from_output .update_draft_token_ids .reset_prefix_cache .has_requests",
    ),
    ("v1.core.sched.async_scheduler",): ("AsyncScheduler",),
    ("v1.structured_output",): ("StructuredOutputManager",),
    ("v1.outputs",): ("ModelRunnerOutput", "KVConnectorOutput", "DraftTokenIds"),
    ("v1.request",): ("Request block_hasher= resumable= prompt_is_token_ids=", "RequestStatus"),
    ("model_executor.layers.mamba.checkpoint",): ("compute_mamba_prefill_checkpoints",),
    ("multimodal.inputs",): ("MultiModalFeatureSpec", "PlaceholderRange"),
    ("lora.request",): ("LoRARequest",),
    ("sampling_params",): ("SamplingParams",),
    ("utils.hashing",): ("get_hash_fn_by_name",),
}
# Before 0.35.0 a spec's class said what a cache keeps. Only the allocate level speaks those types.
_OLDER = {
    ("v1.kv_cache_interface",): (
        *("KVCacheGroupSpec", "FullAttentionSpec", "SlidingWindowSpec"),
        *("ChunkedLocalAttentionSpec", "CircularBufferSpec"),
    )
}
_PLANNING = {
    ("v1.kv_cache_interface",): (
        "AttentionSpec num_kv_heads= head_size= head_size_v= tokens_per_state="
        " state_content_bytes= page_size_padded= block_stride_alignment=",
        "MLAAttentionSpec alignment=",
        "KVCacheLayerConfig is_draft=",
        "KVCacheGroup .from_layers .max_allocated_blocks_per_request",
        "KVCacheLayout .BLHNC .LBHNC",
    ),
    ("v1.core.single_type_kv_cache_manager",): (
        "FullAttentionManager .config",
        "SlidingWindowManager",
        "ChunkedLocalAttentionManager",
        "CircularBufferManager",
        "MambaManager",
    ),
    ("v1.core.kv_cache_planning", "v1.core.kv_cache_utils"): (
        "DefaultKVCacheConfigBuilder",
        "can_share_block_table",
        "get_global_kv_cache_groups",
        "validate_kv_cache_layout",
        "get_kv_cache_configs",
        "get_kv_cache_capacity",
    ),
}
_HOW = "`./nox -s vllm` installs one; to use your own, put its checkout on PYTHONPATH"


def load_vllm() -> SimpleNamespace:
    """Every needed name, and `version`. `plans` says whether it has the plan level.

    `triton_obstacle` is why its Triton code cannot run in this process, or None.
    """
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:  # any folder called vllm is a namespace package
        raise BadInput(f"vLLM is not installed. {_HOW}", "--backend")
    os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
    logging.getLogger("vllm").setLevel(os.environ.setdefault("VLLM_LOGGING_LEVEL", "FATAL").upper())
    obstacle = device.set_up()
    version = getattr(_module("vllm"), "__version__", "of unknown version")
    plans = not hasattr(_module("vllm.v1.kv_cache_interface"), "SlidingWindowSpec")
    found, missing = SimpleNamespace(version=version, plans=plans, triton_obstacle=obstacle), []
    for paths, needs in (*_NEEDED.items(), *(_PLANNING if plans else _OLDER).items()):
        modules = [_module(f"vllm.{path}") for path in paths]
        for name, *parts in map(str.split, needs):
            homes = [module for module in modules if hasattr(module, name)]
            if homes:
                setattr(found, name, getattr(homes[0], name))
                lacking = (part for part in parts if not _has(getattr(found, name), part))
                missing += [name + (p if p.startswith(".") else f"({p})") for p in lacking]
            else:
                missing.append(f"vllm.{paths[0]}.{name}")
    if missing:
        where = os.path.dirname(spec.origin)
        raise BadInput(f"vLLM {version} in {where} lacks {', '.join(missing)}", "--backend")
    return found


def _module(name: str) -> ModuleType | None:
    """None if vLLM has no such module."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        cause = f"{name} imports {error.name}, which is not installed"
        raise BadInput(cause, "--backend") from None


def _has(owner: Any, part: str) -> bool:
    if part.startswith("."):
        return hasattr(owner, part[1:])
    parameters = inspect.signature(owner).parameters
    return part[:-1] in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
