"""Kimi-Linear and Kimi-K3: delta states, with latent attention in every few layers."""

from multikv_models.families.config import Config
from multikv_models.families.declared import Declared
from multikv_models.families.latents import latent_row
from multikv_models.families.states import (
    fit_states,
    kimi_delta,
    recurrent_layers,
)


def declare(config: Config, declared: Declared) -> None:
    if "dsa_config" in config:
        raise config.error("dsa_config", "is not understood: vLLM packs this model its own way")
    serving = declared.serving
    block = serving.block()
    drafts = declared.draft_layers(config, "num_nextn_predict_layers", False)
    for layer, recurrent in declared.layers(_recurrent_layers(config)) + drafts:
        if recurrent:
            declared.state(layer, "self_attn", kimi_delta(config, serving), block_tokens=block)
        else:
            declared.latent(layer, "self_attn", latent_row(config, serving), block_tokens=block)
    bounded = "gate_lower_bound" in config.section("linear_attn_config")
    fit_states(declared, block, "bounded_kimi_delta" if bounded else "kimi_delta")


def _recurrent_layers(config: Config) -> list[bool]:
    linear = config.section("linear_attn_config")
    if "kda_layers" not in linear:
        return recurrent_layers(config)
    counted_from_one = linear.numbers("kda_layers")
    return [layer + 1 in counted_from_one for layer in range(config.layers)]
