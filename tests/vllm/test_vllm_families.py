"""Each family's declaration and plan, against vLLM's own models built as on an H100."""

import json
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
import transformers

from multikv_contract import Options
from multikv_models.declare import declare
from multikv_models.families import FAMILIES, jamba, nanbeige, nemotron_nas
from multikv_reference import ReferenceBackend
from multikv_reference.sizes import page_bytes

MEMORY = 40 * 2**30
WINDOWS = ["sliding_attention", "sliding_attention", "full_attention"] * 2
INDEXED = ["full_attention", "minimax_m3_sparse"] * 3
DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
NOPE = {"mla_use_nope": True, "mhc": True, "indexer_rope_interleave": True}
SPLIT = {"tensor_parallel_size": 2, "kv_cache_dtype": "fp8"}


def model(architecture, model_type, **fields):
    """Six layers, as wide as transformers makes them by default."""
    fields = {"num_hidden_layers": 6, "dtype": "bfloat16"} | fields
    config = transformers.AutoConfig.for_model(model_type, **fields)
    whole = json.loads(config.to_json_string(use_diff=False))
    return whole | {"architectures": [architecture], "max_position_embeddings": 32768}


def cases():
    """Each config with the arguments of `vllm serve`. Some fields are vLLM's spellings."""
    drafted = {"num_nextn_predict_layers": 1}
    qwen = model("Qwen3NextForCausalLM", "qwen3_next", **drafted)
    sparse = model("DeepseekV32ForCausalLM", "deepseek_v32", **drafted)
    gemma = model("Gemma4ForCausalLM", "gemma4_text", layer_types=WINDOWS, num_kv_shared_layers=2)
    mimo = model("MiMoV2FlashForCausalLM", "mimo_v2_flash") | {
        "hybrid_layer_pattern": [0, 1, 1, 1, 1, 0],
        "sliding_window_size": 128,
        "swa_num_attention_heads": 64,
        "swa_num_key_value_heads": 8,
        "swa_head_dim": 192,
        "swa_v_head_dim": 128,
        "layernorm_epsilon": 1e-5,
        "moe_layer_freq": [0] * 6,
    }
    kimi = model("KimiLinearForCausalLM", "kimi_linear", **NOPE) | {
        "linear_attn_config": {
            "num_heads": 32,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
            "kda_layers": [1, 2, 3, 5, 6],
            "full_attn_layers": [4],
        }
    }
    glm = model("Glm5NextForCausalLM", "glm5_next_text", **NOPE)
    glm |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    mixers = ["mamba", "mlp", "attention"] * 2
    flash_next = model("Qwen4ExpForCausalLM", "qwen4_exp_text") | {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "output_gate_type": "sigmoid",
    }
    v4 = model("DeepseekV4ForCausalLM", "deepseek_v4")
    v41 = {key: v4[key] for key in v4 if "types" not in key and "compress_rates" not in key} | {
        "model_type": "deepseek_v41",
        "architectures": ["DeepseekV41ForCausalLM"],
        "compress_ratios": [0, 2, 2, 2, 1, 1],
        "kv_source_layer_ids": [1, 4],
        "index_source_layer_ids": [1, 3, 4],
    }
    minimax = model("MiniMaxM3SparseForCausalLM", "minimax_m3_vl_text", layer_types=INDEXED)
    step = model("Step3p5ForCausalLM", "step3p5", layer_types=WINDOWS, sliding_window=512) | {
        "need_fp32_gate": True,
        "moe_router_activation": "sigmoid",
        "norm_expert_weight": True,
        "use_moe_router_bias": True,
    }
    return {
        "qwen3": (model("Qwen3ForCausalLM", "qwen3"), {}),
        "gpt_oss, split": (model("GptOssForCausalLM", "gpt_oss"), SPLIT),
        "gemma4": (gemma, {}),
        "llama4": (model("Llama4ForCausalLM", "llama4_text", attention_chunk_size=1024), {}),
        "mimo": (mimo, {}),
        "nemotron_h": (model("NemotronHForCausalLM", "nemotron_h", layers_block_type=mixers), {}),
        "qwen3_next": (qwen, {}),
        "qwen3_next, split": (qwen, SPLIT | DRAFTS),
        "qwen4_exp": (flash_next, {}),
        "deepseek_v3": (model("DeepseekV3ForCausalLM", "deepseek_v3"), {}),
        "deepseek_v32": (sparse, {}),
        "deepseek_v32, split": (sparse, SPLIT | DRAFTS),
        "deepseek_v4": (v4, {}),
        "deepseek_v4, long blocks": (v4, {"block_size": 512}),
        "deepseek_v41": (
            {key: v41[key] for key in ("model_type", "architectures")} | {"text_config": v41},
            {},
        ),
        "glm5_next": (glm, {}),
        "glm5_next, packed": (glm, {"kv_cache_dtype": "fp8_ds_mla"}),
        "kimi_linear": (kimi, {}),
        # vLLM 0.35.0 knows these layers by the name that they had before transformers 5.26.
        "minimax_m3": (minimax, {"hf_overrides": {"layer_types": INDEXED}}),
        "step3p5": (step, {}),
    }


CASES = cases()


@pytest.fixture(scope="module")
def answers():
    if [found.version for found in distributions(name="vllm")][:1] != ["0.35.0"]:
        pytest.skip("needs vLLM 0.35.0, which `./nox -s vllm` installs")
    asked = (json.dumps({"config": c, "arguments": a}) for c, a in CASES.values())
    script = Path(__file__).with_name("vllm_on_h100.py")
    run = subprocess.run(
        [sys.executable, script], input="\n".join(asked), capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return dict(zip(CASES, map(json.loads, run.stdout.splitlines()), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_the_default_plan_is_vllms(case, answers):
    (config, arguments), theirs = CASES[case], answers[case]
    assert "error" not in theirs, theirs["error"]
    drafts = arguments.get("speculative_config", {}).get("num_speculative_tokens", 0)
    ours = declare(
        config,
        case,
        tp=arguments.get("tensor_parallel_size", 1),
        kv_dtype=arguments.get("kv_cache_dtype"),
        draft_tokens=drafts,
        block_tokens=arguments.get("block_size"),
    )
    options = Options(
        policy="vllm",
        layout=ours.layout,
        memory_bytes=MEMORY,
        max_len=ours.max_len,
        step_tokens=theirs["step_tokens"],
        prefix_caching=ours.prefix_caching,
        checkpoint_blocks=ours.checkpoint_blocks,
        draft_tokens=drafts,
    )
    plan = ReferenceBackend().plan(ours.topology, options)
    found = {
        "caches": [[c.name, c.block_tokens, page_bytes(c)] for c in ours.topology.caches],
        "groups": [[list(group.caches), group.blocks_per_request] for group in plan.groups],
        **{key: getattr(ours, key) for key in ("layout", "prefix_caching", "max_len")},
        **{key: getattr(plan, key) for key in ("num_blocks", "capacity_tokens")},
    }
    assert found == {key: theirs[key] for key in found}


def test_every_family_that_vllm_builds_from_a_config_alone_is_compared():
    """vLLM no longer has Jamba, and needs the checkpoint's own code for the other two."""
    compared = {FAMILIES[config["model_type"]] for config, _ in CASES.values()}
    assert set(FAMILIES.values()) - compared == {
        jamba.declare,
        nanbeige.declare,
        nemotron_nas.declare,
    }
