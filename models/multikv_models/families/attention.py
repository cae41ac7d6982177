"""Plain attention, whole or in windows: Llama, Mistral, Qwen 2 and 3, Gemma 2 and 3, gpt-oss."""

from multikv_models.families.config import Config
from multikv_models.families.declared import Declared, Layer
from multikv_models.families.serving import Serving

WINDOWED = {"sliding_attention": True, "full_attention": False}

# Where these types leave out a field, their default is a constant, and the usual rule misleads.
_STATES_HEAD_DIM = ("qwen3", "qwen3_vl_text", "gemma2", "gemma3_text", "gpt_oss")
_IMPLIES_KV_HEADS = ("llama", "granite", "phi3")

# Every n-th layer of these types sees the whole sequence.
_FULL_EVERY = {"gemma2": 2, "gemma3_text": 6, "gpt_oss": 2}


def kv_heads(config: Config, serving: Serving) -> int:
    if "num_key_value_heads" not in config and config.text("model_type", "") in _IMPLIES_KV_HEADS:
        return serving.kv_share(config, "num_attention_heads")
    return serving.kv_share(config, "num_key_value_heads")


def head_dim(config: Config) -> int:
    if "head_dim" in config or config.text("model_type", "") in _STATES_HEAD_DIM:
        return config.number("head_dim")
    heads = config.number("num_attention_heads")
    return config.number("hidden_size", least=heads) // heads


def attend(
    declared: Declared,
    layer: Layer,
    heads: int,
    key_dim: int,
    value_dim: int = 0,
    *,
    window: int | None = None,
    role: str = "self_attn.attn",
) -> None:
    """Declares the cache of one attention layer."""
    declared.kv(
        layer,
        role,
        heads,
        key_dim,
        value_dim,
        block_tokens=declared.serving.block(),
        keep="window" if window else "all",
        span=window,
    )


def declare(config: Config, declared: Declared) -> None:
    model_type = config.text("model_type", "")
    role = "attn.attn" if model_type == "gpt_oss" else "self_attn.attn"
    heads, dim = kv_heads(config, declared.serving), head_dim(config)
    layers = declared.layers(_windowed_layers(config, model_type))
    for layer, windowed in layers + declared.draft_layers(
        config, "num_nextn_predict_layers", False
    ):
        window = config.number("sliding_window") if windowed else None
        attend(declared, layer, heads, dim, window=window, role=role)


def _windowed_layers(config: Config, model_type: str) -> list[bool]:
    if "layer_types" in config:
        return config.layer_choices("layer_types", WINDOWED)
    layers = range(config.layers)
    if model_type in _FULL_EVERY:
        every = config.number("sliding_window_pattern", _FULL_EVERY[model_type])
        return [(layer + 1) % every != 0 for layer in layers]
    wanted = config.flag("use_sliding_window", not model_type.startswith("qwen"))
    if not wanted or "sliding_window" not in config:
        return [False for _ in layers]
    first = config.count("max_window_layers") if model_type in ("qwen2", "qwen3") else 0
    return [layer >= first for layer in layers]
