"""Configs and options as people write them, and as they get them wrong."""

import re
import subprocess
import sys
from math import inf, nan
from pathlib import Path

import geometry
import pytest
from geometry import LLAMA_8B

from multikv_contract import BadInput
from multikv_models.declare import Declaration, declare
from multikv_models.families import FAMILIES

FP8_SCHEME = {"quantization_config": {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}}


def first_cache(config, **options):
    return declare(config, "model", **options).topology.caches[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 32.0, "num_key_value_heads": 8.0},
        {"time_step_limit": [0, inf]},
        {"sliding_window": None, "head_dim": None},
        {"torch_dtype": "torch.bfloat16"},
        {"auto_map": {"AutoConfig": "remote.Code"}},
    ],
)
def test_spellings_change_nothing(changes):
    assert declare(LLAMA_8B | changes, "model") == declare(LLAMA_8B, "model")


@pytest.mark.parametrize(
    ("changes", "asked", "dtype"),
    [
        ({}, "auto", "bfloat16"),
        ({}, " FP8 ", "float8_e4m3fn"),
        ({}, "fp8_e5m2", "float8_e5m2"),
        ({"torch_dtype": "float16"}, None, "float16"),
        ({"dtype": "float32"}, None, "bfloat16"),
        (FP8_SCHEME, "auto", "float8_e4m3fn"),
        (FP8_SCHEME, "BF16", "bfloat16"),
        ({"quantization_config": {"kv_cache_quant_algo": "FP8"}}, None, "float8_e4m3fn"),
        ({"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, None, "uint8"),
        ({"quantization_config": {"kv_cache_quant_algo": "INT8"}}, None, "bfloat16"),
    ],
)
def test_kv_dtype(changes, asked, dtype):
    assert first_cache(LLAMA_8B | changes, kv_dtype=asked).dtype == dtype


@pytest.mark.parametrize(("tp", "heads"), [(1, 8), (4, 2), (8, 1), (32, 1)])
def test_kv_heads_are_divided_and_then_copied(tp, heads):
    assert first_cache(LLAMA_8B, tp=tp).heads == heads


@pytest.mark.parametrize(("kind", "max_len"), [("linear", 524288), ("yarn", 131072)])
def test_max_len_follows_rotary_scaling(kind, max_len):
    config = LLAMA_8B | {"rope_scaling": {"type": kind, "factor": 4.0}}
    assert declare(config, "model").max_len == max_len


@pytest.mark.parametrize(
    ("model_type", "fields", "spans"),
    [
        ("qwen2", {}, [None, None, None]),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, [None, 9, 9]),
        ("mistral", {}, [9, 9, 9]),
        ("gemma2", {}, [9, None, 9]),
        ("gemma3_text", {"sliding_window_pattern": 3}, [9, 9, None]),
    ],
)
def test_windows_without_layer_types(model_type, fields, spans):
    config = LLAMA_8B | {"num_hidden_layers": 3, "sliding_window": 9, "head_dim": 8} | fields
    caches = declare(config | {"model_type": model_type}, "model").topology.caches
    assert [cache.span for cache in caches] == spans


def test_drafts_without_draft_layers_are_mentioned():
    declaration = declare(LLAMA_8B, "model", draft_tokens=2)
    assert len(declaration.topology.caches) == 32
    assert any(line.startswith("draft layers: none") for line in declaration.assumptions)


@pytest.mark.parametrize(
    ("config", "options", "field", "cause"),
    [
        ([], {}, "", "must be a JSON object"),
        ({}, {}, "model_type", "is missing"),
        ({"text_config": {"model_type": "rwkv"}}, {}, "text_config.model_type", "'rwkv'"),
        (LLAMA_8B | {"num_hidden_layers": 10**9}, {}, "num_hidden_layers", "limit of 10,000"),
        (LLAMA_8B | {"num_hidden_layers": True}, {}, "num_hidden_layers", "not true"),
        (LLAMA_8B | {"head_dim": inf}, {}, "head_dim", "not Infinity"),
        (LLAMA_8B | {"head_dim": 2**31 - 1}, {}, "", "limit of 1 TiB"),
        (LLAMA_8B | {"layer_types": ["full_attention"]}, {}, "layer_types", "1 entries for 32"),
        (LLAMA_8B | {"layer_types": ["ful_attention"]}, {}, "layer_types[0]", "'full_attention'?"),
        (LLAMA_8B | {"per_layer_config": {"0": {}}}, {}, "per_layer_config", "not understood"),
        (LLAMA_8B | {"model_type": "qwen3"}, {}, "head_dim", "is missing"),
        (LLAMA_8B, {"kv_dtype": "mxfp4_mla"}, "kv_dtype", "mxfp4_mla is not modelled"),
        (LLAMA_8B, {"kv_dtype": "fp8_ds_mla"}, "kv_dtype", "not modelled for this model"),
        (LLAMA_8B, {"kv_dtype": "turboquant_k8v4"}, "kv_dtype", "only beside recurrent states"),
        (geometry.DEEPSEEK_V3, {"kv_dtype": "nvfp4"}, "kv_dtype", "not modelled for this model"),
        (LLAMA_8B, {"gpu": "MI300X"}, "gpu", "name the nearest of"),
        (LLAMA_8B, {"vllm_version": "latest"}, "vllm_version", "such as 0.27.1"),
        (LLAMA_8B, {"tp": 3}, "num_attention_heads", "among 3 GPUs"),
        (LLAMA_8B, {"tp": 0}, "tp", "at least 1"),
        (LLAMA_8B, {"kv_dtype": "int4"}, "kv_dtype", "'int4' is not understood"),
        (LLAMA_8B, {"engine": "vlm"}, "engine", "did you mean 'vllm'?"),
        (LLAMA_8B, {"draft_tokens": 10**6}, "draft_tokens", "limit of 1,024"),
        (geometry.LLAMA_4_SCOUT, {"tp": 5}, "num_key_value_heads", "neither divided nor copied"),
        (geometry.NEMOTRON_NANO, {"tp": 16}, "n_groups", "among 16 GPUs"),
        (geometry.NEMOTRON_NANO | {"hybrid_override_pattern": "E-"}, {}, "", "keeps no cache"),
        (geometry.GLM_5_2, {"block_tokens": 16}, "block_tokens", "multiple of 64"),
        (geometry.GLM_5_2 | {"index_topk_pattern": "S" * 78}, {}, "index_topk_pattern", "none"),
        (geometry.GEMMA_26B | {"num_kv_shared_layers": 27}, {}, "num_kv_shared_layers", "layer 5"),
        (
            geometry.DEEPSEEK_V41_FLASH | {"kv_source_layer_ids": [8]},
            {},
            "kv_source_layer_ids",
            "2",
        ),
        (geometry.NANBEIGE | {"loop_share_kv": True}, {}, "loop_share_kv", "not understood"),
        (geometry.NANBEIGE | {"num_loops": 10**6}, {}, "num_loops", "limit"),
        (geometry.KIMI_K3 | {"dsa_config": {}}, {}, "dsa_config", "not understood"),
        (geometry.QWEN_FLASH_NEXT, {"draft_tokens": 5}, "draft_tokens", "ring of 12"),
        (geometry.DEEPSEEK_V4_FLASH | {"compress_ratios": [2]}, {}, "compress_ratios[0]", "not 2"),
        (geometry.DEEPSEEK_V4_FLASH | {"head_dim": 64}, {}, "head_dim", "must be 512"),
    ],
)
def test_refusals_name_the_field_and_the_cause(config, options, field, cause):
    with pytest.raises(BadInput) as refusal:
        declare(config, "model", **options)
    assert refusal.value.field == field
    assert cause in refusal.value.cause


@pytest.mark.parametrize("config", geometry.MODELS)
def test_a_billion_layers(config):
    text = config.get("text_config", config)
    with pytest.raises(BadInput, match="num_hidden_layers: is more than the limit"):
        declare(text | {"num_hidden_layers": 10**9}, "model")


def test_too_many_caches():
    layers = {"num_hidden_layers": 10_000, "compress_ratios": [4] * 10_000}
    with pytest.raises(BadInput, match="makes 50,001 caches"):
        declare(geometry.DEEPSEEK_V4_FLASH | layers, "model", draft_tokens=1)


def spoilt(config, value):
    """The config with each of its fields in turn, at any depth, set to the value."""
    for key, inner in config.items():
        yield config | {key: value}
        if isinstance(inner, dict):
            yield from (config | {key: changed} for changed in spoilt(inner, value))


@pytest.mark.parametrize("config", geometry.MODELS)
def test_a_spoilt_field_gives_a_topology_or_bad_input(config):
    values = (None, 0, 1, -1, 2**31 - 1, 10**30, 0.5, nan, True, "", "x", [], [None], [[]], {})
    outcomes = set()
    for value in values:
        for changed in spoilt(config, value):
            for engine in ("vllm", "vllm.cpp"):
                try:
                    outcomes.add(type(declare(changed, "m", engine=engine, draft_tokens=1)))
                except BadInput:
                    outcomes.add(BadInput)
    assert outcomes == {Declaration, BadInput}


def test_declaring_imports_no_heavy_library():
    code = (
        "import sys; sys.path[:0] = sys.argv[1:]; import multikv_models.declare; "
        "print(*{'torch', 'numpy', 'numba', 'transformers'} & set(sys.modules))"
    )
    run = subprocess.run([sys.executable, "-c", code, *sys.path], capture_output=True, check=True)
    assert run.stdout.strip() == b""


def test_the_manual_lists_every_model_type():
    table = (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8").split("\n## ")[2]
    rows = [line.split("|")[2] for line in table.splitlines() if line.startswith("| ")]
    assert set(re.findall(r"`(.*?)`", "".join(rows[1:]))) == set(FAMILIES)
