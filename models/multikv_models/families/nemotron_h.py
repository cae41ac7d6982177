"""Nemotron-H: each layer is Mamba2, attention, or a feed-forward layer that keeps nothing."""

from typing import Literal

from multikv_contract import StateTensor
from multikv_models.families.attention import attend, head_dim, kv_heads
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared
from multikv_models.families.serving import Serving, read_dtype
from multikv_models.families.states import fit_states, history

_Kind = Literal["state", "attention", "nothing"]
_KINDS: dict[str, _Kind] = {
    "M": "state",
    "mamba": "state",
    "linear_attention": "state",
    "*": "attention",
    "attention": "attention",
    "full_attention": "attention",
    "E": "nothing",
    "moe": "nothing",
    "-": "nothing",
    "mlp": "nothing",
}


def declare(config: Config, declared: Declared) -> None:
    serving = declared.serving
    kinds = _kinds(config, "hybrid_override_pattern", "layers_block_type", "layer_types")
    layers = declared.layers(kinds)
    if serving.draft_tokens and config.count("num_nextn_predict_layers", 0):
        drafts = _kinds(config, "mtp_hybrid_override_pattern", "mtp_layers_block_type")
        layers += declared.mtp_layers(drafts, len(kinds))
    window = config.number("sliding_window") if "sliding_window" in config else None
    for layer, kind in layers:
        if kind == "state":
            declared.state(layer, "mixer", _mamba2(config, serving), block_tokens=serving.block())
        elif kind == "attention":
            heads = kv_heads(config, serving)
            attend(declared, layer, heads, head_dim(config), window=window, role="mixer.attn")
    if serving.caches_states and not serving.release.has("prefix caching with states"):
        declared.unmodelled.append(
            "this release keeps a state in every block (mamba cache mode all)"
        )
    fit_states(declared, serving.block(), "mamba2")


def _kinds(config: Config, *keys: str) -> list[_Kind]:
    return config.each(config.first(*keys), lambda items, place: items.choice(place, _KINDS))


def _mamba2(config: Config, serving: Serving) -> list[StateTensor]:
    heads, dim = serving.share(config, "mamba_num_heads"), config.number("mamba_head_dim")
    size = config.number("ssm_state_size")
    groups_key = config.first("n_groups", "mamba_n_groups")
    # A lone group is copied to every GPU.
    groups = 1 if config.number(groups_key) == 1 else serving.share(config, groups_key)
    kernel = config.number(config.first("conv_kernel", "mamba_d_conv"), least=2)
    dtype = read_dtype(config, "mamba_ssm_cache_dtype", serving.model_dtype)
    if serving.exact or "mamba_ssm_cache_dtype" not in config:
        dtype = "float32"
    return [
        history(serving, heads * dim + 2 * groups * size, kernel - 1),
        StateTensor(shape=(heads, dim, size), dtype=serving.state_dtype or dtype),
    ]
