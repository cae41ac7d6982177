"""Gemma 4: windows and wider global layers. The last layers may read earlier layers' caches."""

from multikv_models.families.attention import WINDOWED, attend
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared, Layer

# A step must hold a whole video, whose tokens see each other: 32 frames of 78 tokens.
_VIDEO_TOKENS = 32 * 78


def declare(config: Config, declared: Declared) -> None:
    if config.text("use_bidirectional_attention", "vision") != "vision":
        raise config.error("use_bidirectional_attention", "makes an encoder, which keeps no cache")
    if "use_bidirectional_attention" in config and config.path:
        declared.least_batch_tokens = _VIDEO_TOKENS
    # The model makes its last layer global, whatever the list says.
    kinds = [*config.layer_choices("layer_types", WINDOWED)[:-1], False]
    owned = len(kinds) - config.count("num_kv_shared_layers", 0)
    overrides = _overrides(config)
    owners: dict[bool, Layer] = {}
    for layer, windowed in declared.layers(kinds):
        if layer.number >= owned:
            if windowed not in owners:
                cause = f"leaves layer {layer.number} no earlier layer of its type to borrow from"
                raise config.error("num_kv_shared_layers", cause)
            declared.borrow(layer, "self_attn.attn", owners[windowed])
            continue
        owners[windowed] = layer
        heads_key, dim_key = "num_key_value_heads", "head_dim"
        if not windowed and "per_layer_config" not in config:
            dim_key = "global_head_dim"
            if config.flag("attention_k_eq_v"):
                heads_key = config.first("num_global_key_value_heads", heads_key)
        own = overrides.get(layer.number, config)
        heads = declared.serving.kv_share(own if heads_key in own else config, heads_key)
        dim = (own if dim_key in own else config).number(dim_key)
        span = own if "sliding_window" in own else config
        attend(
            declared, layer, heads, dim, window=span.number("sliding_window") if windowed else None
        )


def _overrides(config: Config) -> dict[int, Config]:
    """The fields that single layers set for themselves, as transformers saves them."""
    layers = config.section("per_layer_config")
    for key in layers.fields:
        if not (key.isdecimal() and len(key) < 10):
            raise config.error("per_layer_config", f"{key[:60]!r} is not a layer number")
    return {int(key): layers.section(key) for key in layers.fields}
