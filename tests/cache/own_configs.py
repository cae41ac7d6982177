"""Configs of families that have no miniature. What is left out is transformers' default."""

from functools import cache

from multikv_conformance.judges.forward import TOLERANCE
from multikv_models.own.model import OwnModel

FULL, WINDOW, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def _layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


_TWO = {"num_hidden_layers": 2}
_BOTH = {"all", "window"}
_SHARING = _layers(WINDOW, FULL, WINDOW, FULL) | {"num_kv_shared_layers": 2}

# Each family's fields, and the kinds of cache that must be found.
FAMILIES = {
    "llama": (_TWO, {"all"}),
    "gpt2": ({"n_layer": 2}, {"all"}),
    "mixtral": (_TWO, {"all"}),
    "mistral": (_TWO, {"window"}),
    "gpt_oss": (_TWO, _BOTH),
    "gemma2": (_TWO, _BOTH),
    "cohere2": (_layers(WINDOW, FULL), _BOTH),
    "mimo_v2_flash": (_TWO, _BOTH),
    "llama4_text": ({"num_hidden_layers": 4}, {"all", "chunk"}),
    "dory": (_layers(FULL, WINDOW, FULL) | {"n_input_layers": 1, "n_output_layers": 1}, _BOTH),
    "gemma3n_text": (_SHARING, {"all", "window", "borrowed"}),
    "gemma4_text": (_SHARING, {"all", "window", "borrowed"}),
    "deepseek_v3": (_TWO, {"latent"}),
    "deepseek_v32": (_TWO, {"latent", "indexer"}),
    "qwen4_text": (_layers(LINEAR, "indexed_attention"), {"all", "indexer", "state"}),
    "mamba": (_TWO, {"state"}),
    "mamba2": (_TWO, {"state"}),
    "jamba": (_TWO | {"attn_layer_period": 2, "attn_layer_offset": 1}, {"all", "state"}),
    "bamba": (_TWO | {"attn_layer_indices": [1]}, {"all", "state"}),
    "falcon_h1": (_TWO, {"all", "state"}),
    "nemotron_h": ({"hybrid_override_pattern": "ME*-"}, {"all", "state"}),
    "lfm2": (_layers("conv", FULL), {"all", "state"}),
    "qwen3_next": (_layers(LINEAR, FULL), {"all", "state"}),
    "olmo_hybrid": (_layers(LINEAR, FULL), {"all", "state"}),
    "kimi_linear": (_layers(LINEAR, FULL), {"latent", "state"}),
}


def config_of(family):
    return {"model_type": family} | FAMILIES[family][0]


@cache
def miniature_of(family):
    return OwnModel(config_of(family), TOLERANCE)
