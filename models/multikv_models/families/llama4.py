"""Llama 4: layers with rotary positions see one chunk; those without see everything."""

from multikv_models.families.attention import head_dim, kv_heads
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared


def declare(config: Config, declared: Declared) -> None:
    heads, dim = kv_heads(config, declared.serving), head_dim(config)
    chunk = config.count("attention_chunk_size", 0)
    for layer, rotary in declared.layers(_rotary_layers(config)):
        span = chunk if rotary and chunk else None
        declared.kv(
            layer,
            "self_attn.attn",
            heads,
            dim,
            block_tokens=declared.serving.block(),
            keep="chunk" if span else "all",
            span=span,
        )


def _rotary_layers(config: Config) -> list[bool]:
    # Despite its name, the list is true for a layer that has rotary positions.
    if config.fields.get("no_rope_layers"):
        return config.per_layer("no_rope_layers", Config.flag)
    interval = config.number("no_rope_layer_interval", 4)
    return [(layer + 1) % interval != 0 for layer in range(config.layers)]
