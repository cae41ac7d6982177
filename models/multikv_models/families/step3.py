"""Step-3.5 and 3.7: windows and whole layers, and draft layers that the same list describes."""

from multikv_models.families.attention import WINDOWED, attend
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared


def declare(config: Config, declared: Declared) -> None:
    overrides = config.section("per_layer_config")
    for number in overrides.fields:
        for field in overrides.section(number).fields.keys() - {"num_attention_heads"}:
            raise overrides.section(number).error(field, "is not understood")
    key = config.first("num_key_value_heads", "num_attention_groups")
    heads, dim = declared.serving.kv_share(config, key), config.number("head_dim")
    layers = declared.layers(config.layer_choices("layer_types", WINDOWED))
    listed = [
        windowed
        for key in filter(config.__contains__, ("layer_types", "mtp_layer_types"))
        for windowed in config.each(key, lambda kinds, place: kinds.choice(place, WINDOWED))
    ]
    layers += declared.draft_layers(config, "num_nextn_predict_layers", False)
    if len(listed) < len(layers):
        declared.unmodelled.append(
            "the config gives its draft layers no type; they are windows here"
        )
        listed += [True] * (len(layers) - len(listed))
    for layer, _ in layers:
        window = config.number("sliding_window") if listed[layer.number] else None
        role = "mtp_block.self_attn.attn" if layer.draft else "self_attn.attn"
        attend(declared, layer, heads, dim, window=window, role=role)
