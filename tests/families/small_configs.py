"""A small config of each model type, as transformers writes it."""

import transformers

from multikv_contract.json_text import parse_json

BASE = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HEADS = {"num_key_value_heads": 2, "head_dim": 24}
WINDOW = {"sliding_window": 12}
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 8}
ROUTED = EXPERTS | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1}
QWEN_EXPERTS = EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 8}
LOCAL_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LATENT = ROUTED | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 20,
    "q_lora_rank": 12,
    "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 10,
    "v_head_dim": 14,
}
INDEXER = {"index_head_dim": 16, "index_n_heads": 2, "index_topk": 8}
GATED_DELTA = HEADS | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
KIMI_DELTA = {"linear_num_heads": 2, "linear_head_dim": 10}
QWEN_WINDOWS = WINDOW | {"use_sliding_window": True, "max_window_layers": 3}

FIELDS = {
    "llama": {},
    "granite": {"num_key_value_heads": 2},
    "phi3": {"num_key_value_heads": 2} | WINDOW,
    "mistral": HEADS | WINDOW,
    "mixtral": HEADS | LOCAL_EXPERTS,
    "qwen2": {"num_key_value_heads": 2} | QWEN_WINDOWS,
    "qwen3": HEADS,
    "qwen3_moe": HEADS | QWEN_EXPERTS,
    "qwen3_vl_text": HEADS,
    "gemma2": HEADS | WINDOW,
    "gemma3_text": HEADS | WINDOW | {"num_hidden_layers": 7},
    "glm4_moe": HEADS | ROUTED,
    "gpt_oss": HEADS | WINDOW | LOCAL_EXPERTS,
    "gemma4_text": HEADS
    | WINDOW
    | {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 40,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 4,
    },
    "llama4_text": HEADS | LOCAL_EXPERTS | {"attention_chunk_size": 12, "intermediate_size_mlp": 8},
    "mimo_v2_flash": HEADS | WINDOW | ROUTED | {"num_attention_heads": 8, "v_head_dim": 10},
    "minimax_m2": HEADS | LOCAL_EXPERTS,
    "minimax_m3_vl_text": HEADS
    | LOCAL_EXPERTS
    | {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_head_dim": 16,
        "index_n_heads": 2,
        "index_block_size": 4,
        "rotary_dim": 8,
        "dense_intermediate_size": 8,
        "shared_intermediate_size": 8,
    },
    "step3p5": HEADS
    | WINDOW
    | ROUTED
    | {"layer_types": ["full_attention", "sliding_attention"] * 2, "share_expert_dim": 8},
    "jamba": {"num_key_value_heads": 2, "attn_layer_period": 2, "attn_layer_offset": 1}
    | {"num_experts": 2, "mamba_d_state": 6, "use_mamba_kernels": False},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "glm4_moe_lite": LATENT,
    "mistral4": LATENT,
    "deepseek_v32": LATENT | INDEXER,
    "glm_moe_dsa": LATENT | INDEXER | {"index_topk_pattern": "FSFS"},
    "kimi_linear": LATENT | KIMI_DELTA | {"num_hidden_layers": 5, "num_experts": 2},
    "nemotron_h": HEADS
    | ROUTED
    | {
        "hybrid_override_pattern": "M-*M",
        "mamba_num_heads": 4,
        "mamba_head_dim": 6,
        "ssm_state_size": 10,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "qwen3_next": GATED_DELTA | QWEN_EXPERTS,
    "qwen3_5_text": GATED_DELTA,
    "qwen3_5_moe_text": GATED_DELTA | QWEN_EXPERTS,
    "qwen4_exp_text": GATED_DELTA
    | QWEN_EXPERTS
    | {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 28,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 32,
        "split_ngram_parts": 1,
        "hc_lowrank": 4,
    },
    "glm5_next_text": LATENT | INDEXER | KIMI_DELTA | {"qk_rope_head_dim": 0, "index_kpool": 4},
    "deepseek_v4": INDEXER
    | WINDOW
    | EXPERTS
    | {
        "n_routed_experts": 2,
        "head_dim": 32,
        "q_lora_rank": 12,
        "o_groups": 2,
        "o_lora_rank": 4,
        "compress_ratios": [0, 4, 128, 4],
        "compress_rate_hca": 16,
    },
}
FIELDS["gemma4_unified_text"] = FIELDS["gemma4_text"]


def small_config(model_type):
    return transformers.AutoConfig.for_model(model_type, **BASE | FIELDS[model_type])


def small_json(model_type, **changes):
    """The config as it is read from its file. A field changed to None is left out."""
    fields = parse_json(small_config(model_type).to_json_string(use_diff=False)) | changes
    return {key: value for key, value in fields.items() if value is not None}
