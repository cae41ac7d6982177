"""MiMo-V2: values shorter than keys, and window layers with heads of their own."""

from multikv_models.families.attention import WINDOWED, attend
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared


def declare(config: Config, declared: Declared) -> None:
    serving = declared.serving
    if "hybrid_layer_pattern" in config:
        kinds = config.per_layer("hybrid_layer_pattern", Config.flag)
    else:
        kinds = config.layer_choices("layer_types", WINDOWED)
    if serving.fp8:
        declared.assumptions.append("fp8 with unequal keys and values, which an H100 refuses")
    # vLLM runs one draft layer, however many the checkpoint has.
    drafts = declared.mtp_layers([True], len(kinds), "model.mtp.layers")
    for layer, windowed in declared.layers(kinds) + drafts:
        if not windowed:
            heads = serving.kv_share(config, "num_key_value_heads")
            attend(declared, layer, heads, config.number("head_dim"), config.number("v_head_dim"))
            continue
        if "swa_num_key_value_heads" in config:
            heads = serving.kv_share(config, "swa_num_key_value_heads")
        else:
            doubled = 2 * config.number("num_key_value_heads")
            heads = serving.kv_share(config, "num_key_value_heads", doubled)
        attend(
            declared,
            layer,
            heads,
            config.number(config.first("swa_head_dim", "head_dim")),
            config.number(config.first("swa_v_head_dim", "v_head_dim")),
            window=config.number(config.first("sliding_window_size", "sliding_window")),
        )
