"""Jamba: Mamba1 states, with attention in every few layers."""

from multikv_contract import StateTensor
from multikv_models.families.attention import attend, head_dim, kv_heads
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared
from multikv_models.families.states import fit_states, history

_LAST_RELEASE = 34


def declare(config: Config, declared: Declared) -> None:
    serving = declared.serving
    period, offset = config.number("attn_layer_period"), config.count("attn_layer_offset")
    channels = config.number("mamba_expand") * serving.share(config, "hidden_size")
    dtype = serving.state_dtype or serving.history_dtype or serving.model_dtype
    tensors = [
        history(serving, channels, config.number("mamba_d_conv", least=2) - 1),
        StateTensor(shape=(channels, config.number("mamba_d_state")), dtype=dtype),
    ]
    for layer, attends in declared.layers([n % period == offset for n in range(config.layers)]):
        if attends:
            attend(declared, layer, kv_heads(config, serving), head_dim(config), role="attn")
        else:
            declared.state(layer, "mamba", tensors, block_tokens=serving.block())
    fit_states(declared, serving.block())
    if serving.release.minor > _LAST_RELEASE:
        last = f"0.{_LAST_RELEASE}"
        declared.unmodelled.append(
            f"vLLM refuses this model after {last}; these are {last}'s caches"
        )
