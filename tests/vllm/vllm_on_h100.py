"""Builds vLLM's own models on the meta device, as on an H100, and prints the caches they declare.

A process of its own, for it replaces vLLM's platform. It reads a JSON object a line, with a
`config` and `arguments` for `EngineArgs`, and answers each with a line. Compiled kernels, other
GPUs and the tokenizer are stand-ins. FlashInfer is absent: vLLM's module that looks for it, on the
network too, is never imported.
"""

import gc
import json
import os
import sys
import traceback
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

MEMORY = 40 * 2**30
STOOD_IN = [
    *("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm._flashmla_C"),
    *("vllm._flashmla_extension_C", "vllm._flashkda_C", "vllm._deepselect_C"),
    *("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C"),
    *("vllm.utils.flashinfer", "vllm.third_party.deep_gemm", "vllm.renderers"),
    *("vllm.tokenizers.mistral", "compressed_tensors", "cutlass", "cuda", "quack", "xgrammar"),
]


class StandIn(ModuleType):
    """It has every name, and can do nothing that it is asked about."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name.startswith(("has_", "is_", "supports_", "can_", "use_", "should_")):
            return lambda *_, **__: False
        return MagicMock(name=name)


class StandInFinder:
    def find_spec(self, name, *_):
        if any(f"{name}.".startswith(f"{package}.") for package in STOOD_IN):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


def stop_at_network(event, _):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        traceback.print_stack()
        os._exit(3)


def workspaces(*shapes):
    return [MagicMock() for _ in shapes]


def become_h100(stack):
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.pop("VLLM_TARGET_DEVICE", None)
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", CUDA_VISIBLE_DEVICES="")
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", VLLM_LOGGING_STREAM="ext://sys.stderr")
    os.environ["VLLM_CACHE_ROOT"] = stack.enter_context(TemporaryDirectory())
    sys.addaudithook(stop_at_network)
    sys.meta_path.insert(0, StandInFinder())
    import torch

    torch.ops._C = torch.ops._flashkda_C = MagicMock()
    gpu = SimpleNamespace(multi_processor_count=132, major=9, minor=0, total_memory=80 * 2**30)
    stack.enter_context(patch("torch.library.register_fake", lambda *_, **__: lambda fake: fake))
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability, UnspecifiedPlatform

    platform = vllm.platforms._current_platform = UnspecifiedPlatform()
    from vllm.platforms.cuda import CudaPlatformBase

    answers = {
        "get_device_capability": DeviceCapability(gpu.major, gpu.minor),
        "get_device_name": "NVIDIA H100 80GB HBM3",
        "get_device_total_memory": gpu.total_memory,
        "num_compute_units": gpu.multi_processor_count,
        "device_count": 8,
        "current_device": torch.device("meta"),
        "is_arch_support_pdl": True,
        "is_pin_memory_available": True,
        "is_integrated_gpu": False,
    }
    methods = {name: staticmethod(lambda *_, a=a, **__: a) for name, a in answers.items()}
    platform.__class__ = type("H100", (CudaPlatformBase,), methods | {"device_type": "meta"})
    for name, stand_in in {
        # vLLM would inspect a model in a new process, which has none of this.
        "vllm.model_executor.models.registry._run_in_subprocess": lambda call: call(),
        "vllm.v1.worker.workspace._manager": MagicMock(get_simultaneous=workspaces),
        "torch.cuda.Stream": MagicMock(),
        "torch.cuda.Event": MagicMock(),
        "torch.Event": MagicMock(),
        "torch.accelerator.device_index": MagicMock(),
        "torch.accelerator.current_device_index": lambda: 0,
        "torch.cuda.current_device": lambda: "meta",
        "torch.cuda.get_device_capability": lambda *_: (gpu.major, gpu.minor),
        "torch.cuda.get_device_properties": lambda *_: gpu,
    }.items():
        stack.enter_context(patch(name, stand_in))
    STOOD_IN.append("torchvision")  # only now that transformers has found it missing


def first_rank(tp):
    def group(size):
        ranks = {"device_group.size.return_value": size, "device_group.rank.return_value": 0}
        ends = {"is_first_rank": True, "is_last_rank": True}
        return MagicMock(world_size=size, rank=0, rank_in_group=0, **ends, **ranks)

    groups = dict.fromkeys(("_TP", "_EP", "_ETP"), group(tp))
    groups |= dict.fromkeys(("_PP", "_DP", "_DCP", "_PCP", "_WORLD"), group(1))
    return patch.multiple("vllm.distributed.parallel_state", **groups)


def build(settings):
    """The model, and then its drafter. Each layer enters itself in the forward context."""
    import torch
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    class OnMeta(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, arguments=(), keywords=None):
            keywords = {key: one for key, one in (keywords or {}).items() if key != "pin_memory"}
            device = keywords.get("device")
            if device is not None and (function is torch.empty or "cpu" not in str(device)):
                keywords["device"] = "meta"
            return function(*arguments, **keywords)

    modules = settings.compilation_config.static_forward_context
    with set_default_torch_dtype(settings.model_config.dtype), torch.device("meta"), OnMeta():
        initialize_model(settings)
        own = set(modules)
        if drafter := settings.speculative_config:
            initialize_model(settings, model_config=drafter.draft_model_config)
    for name in modules.keys() - own:
        modules[name].is_draft_layer = True
    return modules


def declared(folder, config, arguments):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.attention.backends import utils
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
    from vllm.v1.worker.gpu import attn_utils

    Path(folder, "config.json").write_text(json.dumps(config))
    fixed = {"skip_tokenizer_init": True, "language_model_only": True, "enforce_eager": True}
    engine = EngineArgs(model=folder, **fixed | arguments)
    settings = engine.create_engine_config(UsageContext.OPENAI_API_SERVER)
    with first_rank(engine.tensor_parallel_size), set_current_vllm_config(settings):
        modules = build(settings)
        current_platform.update_block_size_for_backend(settings)
        layers = attn_utils.get_kv_cache_layer_configs(settings)
        backends = dict.fromkeys(modules[name].get_attn_backend() for name in layers)
        layouts = [layout.name for layout in utils.get_supported_kv_cache_layouts(backends)]
        layout = utils.resolve_kv_cache_layout(settings, [layouts], layers.values())
        groups = planning.get_global_kv_cache_groups(settings, [layers])
        (placed,) = planning.get_kv_cache_configs(settings, [layers], [MEMORY], groups)
        return {
            "caches": [
                [name, c.spec.block_size, c.spec.page_size_bytes] for name, c in layers.items()
            ],
            "groups": [
                [group.layer_names, group.max_allocated_blocks_per_request(settings)]
                for group in placed.kv_cache_groups
            ],
            "layout": "block" if layout.is_block_outermost else "layer",
            "prefix_caching": settings.cache_config.enable_prefix_caching,
            "max_len": settings.model_config.max_model_len,
            "step_tokens": settings.max_in_flight_tokens,
            "num_blocks": placed.num_blocks,
            "capacity_tokens": get_kv_cache_capacity(settings, placed)[0],
        }


def main():
    gc.disable()  # nothing here lives long enough to need it
    with ExitStack() as stack:
        become_h100(stack)
        for line in sys.stdin:
            try:
                answer = declared(stack.enter_context(TemporaryDirectory()), **json.loads(line))
            except Exception:
                answer = {"error": traceback.format_exc()}
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # tearing the modules down would take seconds
