"""Qwen3-Next, Qwen3.5 and Qwen3.6: gated delta states, with attention in every few layers."""

from multikv_contract.limits import MAX_LAYERS
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared
from multikv_models.families.states import (
    fit_states,
    gated_delta,
    gated_delta_dtype,
    recurrent_layers,
)

_VLLM_CPP_BLOCK_TOKENS = 16


def declare(config: Config, declared: Declared) -> None:
    serving = declared.serving
    block = serving.block(_VLLM_CPP_BLOCK_TOKENS if serving.engine == "vllm.cpp" else None)
    kinds = recurrent_layers(config)
    key = config.first("mtp_num_hidden_layers", "num_nextn_predict_layers")
    drafts = [False] * config.number(key, 1, least=0, most=MAX_LAYERS)
    for layer, recurrent in declared.layers(kinds) + declared.mtp_layers(drafts, len(kinds)):
        if recurrent:
            tensors = gated_delta(config, serving, gated_delta_dtype(config, serving))
            declared.state(layer, "linear_attn", tensors, block_tokens=block)
        else:
            heads, dim = serving.kv_share(config, "num_key_value_heads"), config.number("head_dim")
            declared.kv(layer, "self_attn.attn", heads, dim, block_tokens=block)
    fit_states(declared, block, "gated_delta")
