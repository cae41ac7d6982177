"""Starting a `GPUModelRunner` as vLLM's worker does, and the stand-ins that it runs among."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from multikv_conformance.backends.vllm.device import find
from multikv_conformance.backends.vllm.model_runner.gpu import GPU, Idle, as_on_a_gpu
from multikv_conformance.backends.vllm.model_runner.model import Model, PagedLayer, StateLayer
from multikv_conformance.backends.vllm.model_runner.sampler import Drafter, NoLogprobs, Sampler
from multikv_conformance.backends.vllm.settings import StandIn

RUNNER = "vllm.v1.worker.gpu.model_runner"
_GRAPHS = "vllm.v1.worker.gpu.cudagraph_utils"
_GDN_LAYER = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
_MODES = {"piecewise": "FULL_AND_PIECEWISE", "full": "FULL", "none": "NONE"}
_STAND_INS: dict[str, dict[str, Any]] = {
    RUNNER: {
        "Sampler": Sampler,
        "RejectionSampler": lambda sampler, *_, **__: sampler,
        "init_speculator": Drafter,
        "PromptLogprobsWorker": NoLogprobs,
        "StructuredOutputsWorker": Idle,
        "build_custom_logits_processors": Idle,
        "DeviceMemoryProfiler": lambda: _Profiler(),
        "get_model_loader": Idle,
        "initialize_mamba_ssu_backend": Idle,
        "freeze_gc_for_cudagraph_capture": Idle,
        "lock_workspace": Idle,
    },
    _GRAPHS: {
        **dict.fromkeys(("graph_capture", "capture_pool", "current_stream"), Idle),
        "current_platform": SimpleNamespace(get_global_graph_pool=Idle),
        "is_global_first_rank": lambda: False,
    },
    "vllm.distributed.parallel_state": {
        "_PP": SimpleNamespace(is_first_rank=True, is_last_rank=True, world_size=1)
    },
}


class _Profiler(Idle):
    consumed_memory = 0


@contextmanager
def stand_ins(
    settings: dict[str, Any], made: dict[int, torch.Tensor] | None = None
) -> Iterator[None]:
    """A state is far smaller than one of the 16 tiles in which vLLM copies it, so it gets fewer."""
    chosen = {
        "vllm.utils.torch_utils": {"PIN_MEMORY": settings["pinned_memory"]},
        "vllm.v1.worker.mamba_utils": {"_TEMPORAL_TILES": settings["state_tiles"]},
        "vllm.model_executor.layers.mamba.mamba_utils": {
            "get_conv_state_layout": lambda: settings["conv_layout"]
        },
    }
    with ExitStack() as stack:
        for module, names in (_STAND_INS | chosen).items():
            stack.enter_context(patch.multiple(find(module), **names))
        stack.enter_context(as_on_a_gpu(made))
        yield


def started(
    scheduling: Any, layout: Any, graphs: str, model: Model, layers: list[PagedLayer | StateLayer]
) -> Any:
    """With its cache allocated and bound, and no graph captured yet."""
    config = _config(scheduling, layout, graphs, layers)
    planning = "vllm.v1.core.kv_cache_planning:get_kv_cache_config_from_groups"
    with find("vllm.config:set_current_vllm_config")(config), _without_gdn_layer():
        runner = find(f"{RUNNER}:GPUModelRunner")(config, GPU)
        runner.load_model(model=model)
        declared, groups = runner.get_kv_cache_layer_configs(), []
        for number in range(layers[-1].group + 1):
            members = {
                layer.name: declared[layer.name] for layer in layers if layer.group == number
            }
            groups.append(find("vllm.v1.kv_cache_interface:KVCacheGroup").from_layers(members))
        caches = find(planning)(config, groups, config.cache_config.num_gpu_blocks)
        runner.initialize_kv_cache(caches)
        if caches.needs_kv_cache_zeroing:
            runner._init_kv_zero_meta()
    return runner


def _config(scheduling: Any, layout: Any, graphs: str, layers: list[Any]) -> Any:
    """The scheduler's, for one device that serves text and has no connector."""
    config, has_states = copy(scheduling), any(isinstance(each, StateLayer) for each in layers)
    config.lora_config = config.kv_transfer_config = None
    config.parallel_config = copy(config.parallel_config)
    config.parallel_config.pipeline_parallel_size = 1
    config.cache_config = copy(config.cache_config)
    config.cache_config.kv_cache_layout = layout.name
    if has_states and config.scheduler_config.max_num_seqs > config.cache_config.num_gpu_blocks:
        graphs = "none"  # vLLM refuses to capture a batch with more states than there are blocks
    if graphs == "full" and any(each.name.endswith("chunk") for each in layers):
        graphs = "piecewise"  # and to capture chunked attention
    mode = find("vllm.config:CUDAGraphMode")[_MODES[graphs]]
    config.compilation_config = find("vllm.config:CompilationConfig")(cudagraph_mode=mode)
    config.compilation_config.static_forward_context.update({each.name: each for each in layers})
    config.model_config = _changed(
        config.model_config,
        dtype=torch.bfloat16,
        is_hybrid=has_states,
        is_attention_free=False,
        supports_multimodal_inputs=False,
        rswa_window=None,
        hf_config=SimpleNamespace(),
        get_vocab_size=lambda: 2**21,
        get_inputs_embeds_size=lambda: 1,
        get_mamba_chunk_size=lambda: 4,
    )
    if drafter := config.speculative_config:
        config.speculative_config = _changed(
            drafter,
            uses_separate_workspace_lane=False,
            uses_aux_hidden_states=False,
            speculator_config=SimpleNamespace(
                prefer_dense_token_history=False,
                parallel_drafting=False,
                one_token_draft_decodes=False,
            ),
            uses_dynamic_speculative_decoding=lambda: bool(
                drafter.num_speculative_tokens_per_batch_size
            ),
        )
    config._set_cudagraph_sizes()
    return config


def _changed(stand_in: StandIn, **fields: Any) -> StandIn:
    return StandIn(**vars(stand_in) | fields)


@contextmanager
def _without_gdn_layer() -> Iterator[None]:
    """The GDN builder gets a kernel's name from a module that imports every quantizer."""
    stand_in: Any = SimpleNamespace(_resolve_gdn_prefill_backend=lambda _: ("auto", "triton"))
    try:
        sys.modules.setdefault(_GDN_LAYER, stand_in)
        yield
    finally:
        if sys.modules[_GDN_LAYER] is stand_in:
            del sys.modules[_GDN_LAYER]
