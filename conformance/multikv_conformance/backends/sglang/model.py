"""A model with no weights, and SGLang's own model runner around it."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.configs.linear_attn_model_registry import (
    LinearAttnModelSpec,
    register_linear_attn_model,
)
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.model_runner import ModelRunner
from transformers import AutoConfig, PreTrainedConfig

from multikv_conformance.backends.sglang.settings import Shape

VOCABULARY = 2**16
FULL_LAYER, SECOND_LAYER = 0, 1  # the second has the window, the state or both
_FOLDER = TemporaryDirectory(prefix="multikv-sglang-")


class Config(PreTrainedConfig):  # type: ignore[no-untyped-call]
    model_type = "multikv_weightless"

    @property
    def mamba2_cache_params(self) -> Any:
        sizes = {"intermediate_size": 2, "n_groups": 1, "num_heads": 1, "head_dim": 2}
        shape = Mamba2StateShape.create(tp_world_size=1, state_size=1, conv_kernel=2, **sizes)
        dtype = Mamba2StateDType(conv=torch.float32, temporal=torch.float32)
        return Mamba2CacheParams(shape=shape, layers=[SECOND_LAYER], dtype=dtype)


AutoConfig.register(Config.model_type, Config)
register_linear_attn_model(
    LinearAttnModelSpec(
        Config,
        f"{__name__}.Attention",
        support_mamba_cache_extra_buffer=True,
        config_predicate=lambda config: hasattr(config, "mamba_chunk_size"),
    )
)


@cache
def model_path(shape: Shape) -> str:
    """A folder with the model's config.json."""
    config: dict[str, Any] = {
        "model_type": Config.model_type,
        "architectures": [EntryClass.__name__],
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 2**20,
        "num_hidden_layers": 2 if shape.state_chunk or shape.span else 1,
        "full_attention_layer_ids": [FULL_LAYER],
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 1),
        **dict.fromkeys(("hidden_size", "head_dim"), 4),
    }
    if shape.span:
        pattern = [0 if shape.full else 1, 1]
        config |= {"is_hybrid_swa": True, "hybrid_layer_pattern": pattern}
        config["sliding_window"] = shape.span - 1
    if shape.state_chunk:
        config["mamba_chunk_size"] = shape.state_chunk
    folder = Path(_FOLDER.name, f"{shape.full}-{shape.span}-{shape.state_chunk}")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


class WeightlessForCausalLM(torch.nn.Module):
    """`run` stands for its layers, and returns the token that each request samples."""

    run: Callable[[Any], list[int]]

    def forward(self, input_ids: Any, positions: Any, forward_batch: Any, **_: Any) -> Any:
        self.sampled = torch.tensor(self.run(forward_batch))
        output = LogitsProcessorOutput(next_token_logits=None)
        if forward_batch.return_logprob:
            output.next_token_logprobs = torch.zeros(len(self.sampled))
            if (scored := forward_batch.extend_input_logprob_token_ids_gpu) is not None:
                output.input_token_logprobs = torch.zeros(len(scored))
        return output


EntryClass = WeightlessForCausalLM  # the name by which SGLang finds a model


class Attention(AttentionBackend):  # type: ignore[misc]
    """It has no kernels. With states, `states` is SGLang's own builder of their metadata."""

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.token_to_kv_pool, self.req_to_token_pool = (
            runner.token_to_kv_pool,
            runner.req_to_token_pool,
        )
        self.states = None
        if runner.req_to_token_pool.holds_state_slots:
            self.states = MambaAttnBackendBase(runner)
            self.states.conv_states_shape = (4, 1)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if self.states:
            self.states.init_forward_metadata(forward_batch)

    def update_mamba_state_after_mtp_verify(self, **commit: Any) -> None:
        self.commit = commit


class _Eager:
    def __init__(self, runner: Any) -> None:
        self._runner = runner

    def execute(self, forward_batch: Any, **_: Any) -> Any:
        self._runner.attn_backend.init_forward_metadata(forward_batch)
        return self._runner.model.forward(None, None, forward_batch)


class Runner(ModelRunner):  # type: ignore[misc]
    """It sizes and builds the pools, and clears and copies states, as it does on a GPU."""

    def load_model(self) -> None:
        self.model, self.dtype = WeightlessForCausalLM(), self.model_config.dtype
        self.loader, self.load_config = SimpleNamespace(preloaded_weights_bytes=0), None
        self.moe_skips_dp_pad_rows = False
        # The one model of SGLang's that has only windows keeps its whole prompt.
        self.prefill_aware_swa = self.model_config.full_attention_layer_ids == []
        self.sliding_window_size = self.model_config.sliding_window_size

    def init_attention_backends(self) -> None:
        self.attn_backend = Attention(self)
        self.prefill_attention_backend_str = self.decode_attention_backend_str = "torch_native"

    def init_cuda_graphs(self, **_: Any) -> None:
        self.decode_cuda_graph_runner = self.prefill_cuda_graph_runner = None
        self.eager_runner = _Eager(self)

    def prewarm_sampling(self) -> None:
        pass

    def sample(self, *_: Any, **__: Any) -> Any:
        return self.model.sampled
