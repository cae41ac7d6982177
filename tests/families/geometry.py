"""The numbers of real models that their caches depend on, spelt as their publishers spell them."""


def model(model_type, layers, heads, max_len, **fields):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": max_len,
        **fields,
    }


def qwen_hybrid(model_type, layers, heads, kv_heads, value_heads, **fields):
    text = model(
        model_type,
        layers,
        heads,
        262144,
        num_key_value_heads=kv_heads,
        head_dim=256,
        full_attention_interval=4,
        linear_num_key_heads=16,
        linear_num_value_heads=value_heads,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
        mamba_ssm_dtype="float32",
        **fields,
    )
    return {"text_config": text}


def kimi_delta(heads, **fields):
    return {"num_heads": heads, "head_dim": 128, "short_conv_kernel_size": 4, **fields}


LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
ONE_DRAFT = {"num_nextn_predict_layers": 1}

LLAMA_8B = model("llama", 32, 32, 131072, hidden_size=4096, num_key_value_heads=8)
GPT_OSS_20B = model(
    "gpt_oss", 24, 64, 131072, num_key_value_heads=8, head_dim=64, sliding_window=128
)
GEMMA_26B = model(
    "gemma4_text",
    30,
    16,
    262144,
    layer_types=(5 * ["sliding_attention"] + ["full_attention"]) * 5,
    sliding_window=1024,
    num_key_value_heads=8,
    head_dim=256,
    attention_k_eq_v=True,
    num_global_key_value_heads=2,
    global_head_dim=512,
)
LLAMA_4_SCOUT = model(
    "llama4_text", 48, 40, 10485760, num_key_value_heads=8, head_dim=128, attention_chunk_size=8192
)
MIMO_FLASH = model(
    "mimo_v2_flash",
    48,
    64,
    262144,
    hybrid_layer_pattern=[int(layer > 0 and layer % 6 != 5) for layer in range(48)],
    sliding_window_size=128,
    num_key_value_heads=4,
    swa_num_key_value_heads=8,
    head_dim=192,
    v_head_dim=128,
)
QWEN_35B = qwen_hybrid("qwen3_5_moe_text", 40, 16, 2, 32)
QWEN_27B = qwen_hybrid("qwen3_5_text", 64, 24, 4, 48)
QWEN_FLASH_NEXT = qwen_hybrid(
    "qwen4_exp_text",
    48,
    24,
    2,
    48,
    indexer_head_dim=128,
    indexer_compress_ratio=4,
    hidden_size=2560,
    hc_count=4,
    ple_layer_ids=[2],
    ple_conv_kernel_size=4,
    ngram_size=3,
    rope_parameters={"mrope_section": [11, 11, 10]},
)
GLM_5_2 = model(
    "glm_moe_dsa",
    78,
    64,
    1048576,
    index_head_dim=128,
    index_topk_freq=4,
    index_skip_topk_offset=3,
    **LATENT | ONE_DRAFT,
)
GLM_5_3_FLASH = model(
    "glm5_next_text",
    45,
    64,
    1048576,
    layer_types=((3 * ["linear_attention"] + ["deepseek_sparse_attention"]) * 12)[:45],
    linear_attn_config=kimi_delta(64),
    kv_lora_rank=512,
    qk_rope_head_dim=0,
    index_head_dim=128,
    index_kpool=4,
    **ONE_DRAFT,
)
DEEPSEEK_V3 = model("deepseek_v3", 61, 128, 163840, **LATENT | ONE_DRAFT)
DEEPSEEK_V4_FLASH = model(
    "deepseek_v4",
    43,
    64,
    1048576,
    compress_ratios=[0, 0, *[4, 128] * 20, 4, 0],
    head_dim=512,
    index_head_dim=128,
    sliding_window=128,
    **ONE_DRAFT,
)
KIMI_K3 = model(
    "kimi_linear",
    93,
    96,
    1048576,
    linear_attn_config=kimi_delta(96, kda_layers=[n for n in range(1, 93) if n % 4]),
    **LATENT,
)
NEMOTRON_NANO = model(
    "nemotron_h",
    52,
    32,
    262144,
    hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4,
    num_key_value_heads=2,
    head_dim=128,
    mamba_num_heads=64,
    mamba_head_dim=64,
    ssm_state_size=128,
    n_groups=8,
    conv_kernel=4,
)
DEEPSEEK_V41_FLASH = model(
    "deepseek_v41_text",
    40,
    64,
    1048576,
    compress_ratios=[0, 0, *[2] * 18, *[1] * 20],
    kv_source_layer_ids=[2, 8, 14, 20],
    index_source_layer_ids=[2, 8, 14, 20, 24, 28, 32, 36],
    head_dim=512,
    index_head_dim=128,
    sliding_window=128,
)
MINIMAX_M3 = model(
    "minimax_m3",
    60,
    64,
    1048576,
    num_key_value_heads=4,
    head_dim=128,
    sparse_attention_config={"sparse_attention_freq": [0] * 3 + [1] * 57, "sparse_index_dim": 128},
)
STEP_FLASH = model(
    "step3p5",
    45,
    64,
    65536,
    num_attention_groups=8,
    head_dim=128,
    sliding_window=512,
    layer_types=(["full_attention"] + ["sliding_attention"] * 3) * 12,
    num_nextn_predict_layers=3,
)
NANBEIGE = model("nanbeige", 22, 48, 262144, num_key_value_heads=8, head_dim=128, num_loops=2)
JAMBA = model(
    "jamba",
    32,
    32,
    262144,
    hidden_size=4096,
    num_key_value_heads=8,
    attn_layer_period=8,
    attn_layer_offset=4,
    mamba_expand=2,
    mamba_d_conv=4,
    mamba_d_state=16,
)

MODELS = [
    DEEPSEEK_V41_FLASH,
    MINIMAX_M3,
    STEP_FLASH,
    NANBEIGE,
    JAMBA,
    LLAMA_8B,
    GPT_OSS_20B,
    GEMMA_26B,
    LLAMA_4_SCOUT,
    MIMO_FLASH,
    QWEN_35B,
    QWEN_FLASH_NEXT,
    GLM_5_2,
    GLM_5_3_FLASH,
    DEEPSEEK_V3,
    DEEPSEEK_V4_FLASH,
    KIMI_K3,
    NEMOTRON_NANO,
]
