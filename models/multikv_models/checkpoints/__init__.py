"""Miniatures that an engine loads as it would a published model. Nothing here imports torch.

They keep what engines take for granted of a family, such as four residual streams or DeepSeek's
ratios of 4 and 128, and their cached rows are multiples of 32, so that they can be quantized.
A layer that selects rows comes last: when rounding flips its top-k, one token's logits change.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from multikv_contract import StateCache, StateTensor, Topology
from multikv_models.declare import declare
from multikv_models.miniatures import MINIATURES, VOCABULARY

MAX_POSITIONS = 4096


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """`config` has the keys of the family's published config.json. `seed` fixes the weights.

    >>> [cache.span for cache in CHECKPOINTS["window-checkpoint"].topology.caches]
    [12, 12, 12, None]
    """

    name: str
    config: Mapping[str, Any]
    seed: int = 0

    @cached_property
    def topology(self) -> Topology:
        """The model's caches, in float32."""
        config = {key: value for key, value in self.config.items() if value is not None}
        if config["model_type"] == "lfm2":
            return _with_convolutions(_declared(self.name, config, "llama"), config)
        family = "gemma3_text" if config["model_type"] == "olmo3" else config["model_type"]
        return _declared(self.name, config, family)


def _declared(name: str, config: Mapping[str, Any], family: str) -> Topology:
    """The caches that a model of `family` would keep, with these sizes."""
    config = {**config, "model_type": family}
    if family == "llama":
        del config["layer_types"]
    return declare(config, name, engine="vllm.cpp", kv_dtype="float32").topology


def _with_convolutions(topology: Topology, config: Mapping[str, Any]) -> Topology:
    """A state in place of the keys and values of each of LFM2's convolution layers."""
    shape = (config["conv_L_cache"] - 1, config["hidden_size"])
    tensors = (StateTensor(shape=shape, dtype="float32"),)
    caches = tuple(
        StateCache(
            name=f"model.layers.{cache.layer}.conv",
            layer=cache.layer,
            block_tokens=cache.block_tokens,
            tensors=tensors,
        )
        if kind == "conv"
        else cache
        for kind, cache in zip(config["layer_types"], topology.caches, strict=True)
    )
    return replace(topology, caches=caches, groups=None)


_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "max_position_embeddings": MAX_POSITIONS,
    "tie_word_embeddings": False,
    "pad_token_id": None,
}
_HYBRID_LAYERS = ["linear_attention"] * 3 + ["full_attention"]
_QWEN_ROPE = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.25,
    "mrope_section": [2, 1, 1],
}


def _like(miniature: str, *but: str) -> dict[str, Any]:
    config = MINIATURES[miniature].config
    return {key: value for key, value in config.items() if key not in but} | _SHARED


_GLM = _like("glm-miniature", "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim") | {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "layer_types": ["linear_attention"] * 3 + ["deepseek_sparse_attention"],
    "first_k_dense_replace": 3,
    "mla_use_nope": True,
    "index_head_dim": 32,
    "linear_attn_config": {
        "num_heads": 4,
        "head_dim": 16,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "kda_layers": [0, 1, 2],
        "full_attn_layers": [3],
    },
    "hc_mult": 4,
}
_QWEN = _like("qwen-miniature") | {
    "architectures": ["Qwen4ExpForCausalLM"],
    "layer_types": _HYBRID_LAYERS,
    "head_dim": 32,
    "rope_parameters": _QWEN_ROPE,
    "indexer_head_dim": 32,
    "ple_embed_dim": 64,
    "split_ngram_parts": 1,
}
_DEEPSEEK = _like(
    "deepseek-miniature",
    "layer_types",
    "mlp_layer_types",
    "compress_rates",
    "partial_rotary_factor",
) | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "compress_ratios": [0, 128, 4],
    "num_hash_layers": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 4,
    "index_head_dim": 64,
    "hc_mult": 4,
}
_DENSE = _SHARED | {
    "num_hidden_layers": 4,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "eos_token_id": None,
}
_QWEN3_5 = _DENSE | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "layer_types": _HYBRID_LAYERS,
    "rope_parameters": _QWEN_ROPE,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
}
# Frequencies that are powers of two, so that no engine's rounding of an angle grows with position.
_EXACT_ROPE = {"rope_type": "default", "rope_theta": 2.0**16}
_WINDOWED = _DENSE | {
    "rope_parameters": {"sliding_attention": _EXACT_ROPE, "full_attention": _EXACT_ROPE},
    "architectures": ["Olmo3ForCausalLM"],
    "model_type": "olmo3",
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 2,
}
_LFM2 = _DENSE | {
    "architectures": ["Lfm2ForCausalLM"],
    "model_type": "lfm2",
    "layer_types": ["conv", "conv", "full_attention", "conv"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_parameters": _EXACT_ROPE,
    "conv_L_cache": 3,
    "block_ff_dim": 32,
    "block_auto_adjust_ff_dim": False,
}

CHECKPOINTS = {
    checkpoint.name: checkpoint
    for checkpoint in (
        Checkpoint("glm-checkpoint", _GLM),
        Checkpoint("qwen-checkpoint", _QWEN),
        Checkpoint("deepseek-checkpoint", _DEEPSEEK),
        Checkpoint("window-checkpoint", _WINDOWED | {"sliding_window": 12}),
        Checkpoint("window128-checkpoint", _WINDOWED | {"sliding_window": 128}),
        Checkpoint("qwen3.5-checkpoint", _QWEN3_5),
        Checkpoint("lfm2-checkpoint", _LFM2),
    )
}
