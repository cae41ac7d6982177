"""Llama-Nemotron: a Llama whose layers each have their own KV heads, or no attention at all."""

from multikv_models.families.attention import attend, head_dim
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared

_NOT_UNDERSTOOD = ("replace_with_linear", "window_length", "num_sink_tokens")


def declare(config: Config, declared: Declared) -> None:
    query_heads = config.number("num_attention_heads")
    for layer, fields in declared.layers(config.per_layer("block_configs", Config.section)):
        attention = fields.section("attention")
        if attention.flag("no_op"):
            continue
        for key in _NOT_UNDERSTOOD:
            if attention.fields.get(key):
                raise attention.error(key, "is not understood")
        heads = query_heads // attention.number("n_heads_in_group", most=query_heads)
        share = declared.serving.kv_share(attention, "n_heads_in_group", heads)
        attend(declared, layer, share, head_dim(config))
