"""vLLM 0.35.0: a prompt of one token gets a Mamba or GDN state that has seen placeholder drafts.

While other requests decode, `Scheduler.schedule` pads a new request's last token with placeholder
drafts, even if it is also the first. The model runner runs such a row as a decode only if it has a
state already. As a prefill it saves one state, after the placeholders, and nothing rolls that back.
Expected: no padding for a request that has computed nothing.
"""

import logging
import os
from types import SimpleNamespace
from unittest.mock import patch

os.environ["VLLM_TARGET_DEVICE"] = "empty"  # the CPU platform wants Triton

import numpy as np
import torch
from vllm.config import DeviceConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

DRAFTS = 2


def main() -> int:
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.model_config = SimpleNamespace(  # a real one needs a model
        max_model_len=64,
        runner_type="generate",
        multimodal_config=None,
        skip_tokenizer_init=True,
        **dict.fromkeys(("uses_mrope", "is_encoder_decoder", "is_diffusion"), False),
        **dict.fromkeys(("supports_multimodal_inputs", "return_sampling_mask"), False),
    )
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = 64, 8
    config.cache_config.enable_prefix_caching = False
    spec = MambaSpec(block_size=64, shapes=((8,),), dtypes=(torch.uint8,))
    layer = MambaManager.layer_config(spec, num_speculative_blocks=DRAFTS)
    caches = KVCacheConfig(8, [], [KVCacheGroup.from_layers({"a": layer})])
    with patch.multiple(
        VllmConfig, num_speculative_tokens=DRAFTS, num_scheduled_spec_tokens=DRAFTS
    ):
        scheduler = Scheduler(config, caches, StructuredOutputManager(config), block_size=64)
    scheduler.add_request(Request("old", [1, 2], SamplingParams(), None))
    first = scheduler.schedule()
    scheduler.update_from_output(first, ModelRunnerOutput(["old"], sampled_token_ids=[[7]]))
    scheduler.add_request(Request("new", [3], SamplingParams(), None))
    step = scheduler.schedule()
    requests = SimpleNamespace(
        req_id_to_index={"old": 0, "new": 1},
        prefill_len=SimpleNamespace(np=np.array([2, 1])),
        num_computed_prefill_tokens=np.array([2, 0]),
    )
    unused = dict.fromkeys(("use_pp", "adaptive_verification", "pcp_manager"))
    runner = SimpleNamespace(req_states=requests, decode_query_len=1 + DRAFTS, **unused)
    batch, _ = GPUModelRunner.gather_batch_req_state(runner, step, dummy_run=False)
    drafts = step.scheduled_spec_decode_tokens.get("new")
    if drafts and not batch.prefill_runs_as_decode_np[batch.req_ids.index("new")]:
        print(f"FAULT: a prompt of one token runs as a prefill, with the drafts {drafts}")
        return 1
    print("ok")
    return 0


if __name__ == "__main__":
    logging.disable()
    raise SystemExit(main())
