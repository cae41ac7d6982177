"""A `model_type` that no family lists takes its caches from transformers' own model."""

import json

import pytest
from small_configs import small_config

from multikv_contract import BadInput
from multikv_models import declare as declaring
from multikv_models.declare import declare

# Were its weights made, each layer's would take 0.5 TiB.
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 2**17, "n_head": 1024, "n_positions": 777}


def shapes(declaration):
    fields = (vars(cache) for cache in declaration.topology.caches)
    return [{key: value for key, value in cache.items() if key != "name"} for cache in fields]


@pytest.mark.parametrize(
    "model_type", ["gemma2", "llama4_text", "deepseek_v3", "nemotron_h", "jamba"]
)
def test_a_listed_family_comes_out_the_same_when_it_is_not_listed(model_type, monkeypatch):
    """Windows, chunks, latents, and the states of Mamba2 and Mamba1, on one of two GPUs."""
    config = json.loads(small_config(model_type).to_json_string(use_diff=False))
    options = {"tp": 2, "kv_dtype": "float32"}
    listed = declare(config, "small", **options)
    monkeypatch.setattr(declaring, "FAMILIES", {})
    unlisted = declare(config, "small", **options)
    assert any("not a listed family" in line for line in unlisted.assumptions)
    assert shapes(unlisted) == shapes(listed)
    assert (unlisted.max_len, unlisted.checkpoint_blocks) == (512, listed.checkpoint_blocks)


def test_the_sizes_are_the_full_models_under_any_names():
    declaration = declare(GPT2, "wide", tp=4, kv_dtype="fp8", draft_tokens=1)
    caches = [(c.heads, c.key_dim, c.value_dim, c.dtype) for c in declaration.topology.caches]
    assert caches == [(256, 128, 128, "float8_e4m3fn")] * 2
    assert declaration.max_len == 777
    assert "declares" not in declaration.assumptions[0]
    assert "vLLM may declare others" in declaration.unmodelled[0]
    assert "draft layers" in declaration.unmodelled[1]


def test_a_null_is_not_a_default():
    config = {"model_type": "smollm3", "num_hidden_layers": 1}
    for changes, heads in (({}, 4), ({"num_key_value_heads": None}, 16)):
        assert declare(config | changes, "small").topology.caches[0].heads == heads


@pytest.mark.parametrize(
    ("config", "field", "cause"),
    [
        ({"model_type": "lama"}, "model_type", "own code is never run; did you mean 'llama'?"),
        ({"model_type": "bert"}, "model_type", "it is an encoder"),
        ({"model_type": "t5"}, "model_type", "no causal language model"),
        ({"model_type": "rwkv", "num_hidden_layers": 2}, "model_type", "cache class of its own"),
        (GPT2 | {"n_head": "many"}, "model_type", "transformers refuses the config"),
        (GPT2 | {"n_layer": 10**9}, "n_layer", "limit of 256"),
    ],
)
def test_what_cannot_be_known_is_refused(config, field, cause):
    with pytest.raises(BadInput) as refusal:
        declare(config, "model")
    assert refusal.value.field == field
    assert cause in refusal.value.cause


def test_an_indexers_format_is_not_guessed(monkeypatch):
    config = json.loads(small_config("deepseek_v32").to_json_string(use_diff=False))
    monkeypatch.setattr(declaring, "FAMILIES", {})
    with pytest.raises(BadInput, match="keeps indexer rows, whose format is each engine's own"):
        declare(config, "small")
