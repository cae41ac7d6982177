"""`plan` with the flags and the defaults of `vllm serve`."""

import json
import shlex

import pytest

WINDOWS = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "sliding_window": 128,
    "max_position_embeddings": 65536,
}
STATES = WINDOWS | {
    "model_type": "qwen3_next",
    "full_attention_interval": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
}
LATENT = WINDOWS | {
    "model_type": "glm_moe_dsa",
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
}
HEAD = {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64}


@pytest.fixture
def run(multikv, save):
    def run(line, config=WINDOWS):
        save("model/config.json", config)
        return multikv("plan", *shlex.split(line))

    return run


@pytest.fixture
def case(run):
    def case(flags, config=WINDOWS):
        result = run(f"model --json {flags}", config)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return case


def test_a_config_takes_the_servers_defaults_and_a_topology_keeps_its_own(case, small):
    common = {"policy": "vllm", "memory_bytes": 40 * 2**30}
    served = {"layout": "layer", "max_len": 65536, "step_tokens": 16384, "prefix_caching": True}
    assert case("", STATES)["options"] == common | served | {"checkpoint_blocks": 1}
    assert case("--policy vllm", small)["options"] == common | {"layout": "block", "max_len": 32768}
    assert case("--engine vllm.cpp")["options"]["max_len"] == 32768
    assert case("--policy optimal")["options"]["layout"] == "block"


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("--gpu a100", 4096),
        ("--gpu B200", 32768),
        ("--gpu B200 --vllm-version 0.27.1", 16384),
        ("--gpu 'DGX Spark'", 4096),
        ("--gpu GB10 --vllm-version 0.32.0", 16384),
        ("--vllm-version 0.25.1", 8192),
        ("--no-async-scheduling", 8192),
        ("--max-num-batched-tokens 4K -pp 2", 3 * 4096),
        ("--max-num-batched-tokens 4k --async-scheduling-depth 3", 12000),
        ("--vllm-version 0.30 --spec-method ngram --spec-tokens 2", 8192),
        ("--step-tokens 100 --gpu B200", 100),
    ],
)
def test_tokens_in_flight(case, flags, tokens):
    assert case(flags)["options"]["step_tokens"] == tokens


@pytest.mark.parametrize(
    ("flags", "block", "checkpoints"),
    [
        ("--block-size 16", 128, 1),
        ("--block-size 16 --no-enable-prefix-caching", 80, 0),
        ("--vllm-version 0.32", 80, 0),
        ("--vllm-version 0.33", 128, 1),
        ("--vllm-version 0.33 --gpu RTX3090", 80, 0),
        ("--block-size 16 --disable-prefix-caching --mamba-ssm-cache-dtype float32", 144, 0),
    ],
)
def test_block_steps_and_checkpoints(case, flags, block, checkpoints):
    """The state has 37,376 bytes, or 70,144 in float32, and a token 512."""
    found = case(flags, STATES)
    assert {cache["block_tokens"] for cache in found["topology"]["caches"]} == {block}
    assert found["options"].get("checkpoint_blocks", 0) == checkpoints


@pytest.mark.parametrize(
    "line",
    [
        "model --tensor-parallel-size 2 --max-model-len 8K --kv-cache-dtype fp8",
        "vllm serve model -tp=2 --max_model_len 8192 --kv-cache-dtype=fp8_e4m3 --port 80 -O3",
        "python3 -m vllm.entrypoints.openai.api_server --model model -tp 2 --max-len 8k"
        " --kv-dtype fp8",
        "model A=b vllm serve org/other --tensor-parallel 2 --max-len 8k --kv-dtype fp8 '\\'",
        "'vllm serve --model model -tp 2 --api-key a b --max-model-len 8.192k --kv-dtype fp8'",
        "model --tp 2 --kv-dtype fp8 --hf-overrides.max_position_embeddings 8192 -cc.mode=3"
        " --attention-backend FLASHINFER --no-use-replayssm --gpu-memory-utilization 0.9",
    ],
)
def test_spellings_give_one_plan(run, case, line):
    ours = case("--tp 2 --max-len 8k --kv-dtype fp8 --memory 1GiB")
    assert json.loads(run(f"{line} --kv-cache-memory-bytes 1G --json").stdout) == ours


def test_ignored_flags_are_listed_without_their_values(run):
    output = run("HF_TOKEN=hush vllm serve model --api-key hush --trust_remote_code").output
    assert "ignored  HF_TOKEN --api-key --trust-remote-code\n" in output
    assert "hush" not in output


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("model --use-replayssm --config a.yaml", "--use-replayssm, --config: changes vLLM's"),
        ("model --attention_config.use_fp4_indexer_cache True", "--attention-config: changes"),
        ("model --attention-backend CUTLASS_MLA", "--attention-backend: changes"),
        ("VLLM_PP_LAYER_PARTITION=1,3 vllm serve model", "VLLM_PP_LAYER_PARTITION: changes"),
        ("model --gpu-memory-utilization 0.9", "--gpu-memory-utilization: is not modelled"),
        ("model --engine vllm.cpp --gpu A100", "--gpu: applies only to --engine vllm"),
        ("model --max-model-lne 5", "No such option"),
        ("model --tp 2 -tp 4", "says otherwise"),
        ("model --kv-cache-dtype octave_k3v4", "--kv-cache-dtype: octave_k3v4 is not modelled"),
        ("model -tp 2 -dcp 2", "--decode-context-parallel-size: must divide 1"),
        ("model -pp 5", "more than the model's 4 layers"),
        ("model -pp 2 --stage 2", "the last stage is 1"),
        ("model -sc {}x", "is not JSON"),
        ("model --spec-method mtp", "num_speculative_tokens: is missing"),
        ("model --spec-method dfly --spec-tokens 1", "'dfly' is not modelled"),
        ("model --spec-model ./absent --spec-tokens 1", "name its config with --spec-model"),
    ],
)
def test_a_refusal_names_the_flag(run, line, said):
    result = run(line)
    assert (result.exit_code, said in result.output) == (2, True), result.output


@pytest.mark.parametrize(
    ("flags", "row_bytes"),
    [
        ("", None),
        ("--kv-cache-dtype fp8", 656),
        ("--gpu RTXPRO6000", 656),
        ("--gpu B200", None),
        ("--gpu B200 --kv-cache-dtype fp8_ds_mla", 656),
        ("--gpu B200 --kv-cache-dtype nvfp4_ds_mla", 352),
    ],
)
def test_a_sparse_latents_row_follows_the_gpu(case, flags, row_bytes):
    latent = case(flags, LATENT)["topology"]["caches"][1]
    assert latent.get("row_bytes") == row_bytes
    assert (latent["dtype"] == "bfloat16") == (not flags)


@pytest.mark.parametrize("head", [HEAD, {"transformer_layer_config": HEAD}])
def test_a_separate_drafter_takes_the_place_of_the_models_own(case, save, head):
    save("eagle3/config.json", head)
    caches = case("--spec-model eagle3 --spec-tokens 1", STATES)["topology"]["caches"]
    (draft,) = [cache for cache in caches if cache.get("draft")]
    assert (draft["name"], draft["layer"], draft["heads"]) == (
        "draft.layers.0.self_attn.attn",
        4,
        8,
    )
    # The drafter's token has 2,048 bytes, so the least block already holds a state.
    assert {cache["block_tokens"] for cache in caches} == {64}
    assert caches[0]["page_bytes"] == 64 * 2048


def test_a_lookup_drafts_without_layers(case):
    found = case("""-sc '{"method": "ngram", "num_speculative_tokens": 3}'""", STATES)
    assert (len(found["topology"]["caches"]), found["options"]["draft_tokens"]) == (4, 3)


def test_the_longest_that_fits(run, case):
    longest = case("--memory 16MiB --max-model-len auto")["options"]["max_len"]
    exits = [run(f"model --memory 16MiB --max-len {n}").exit_code for n in (longest, longest + 1)]
    assert exits == [0, 1]
    assert case("--memory 16MiB")["options"]["max_len"] == longest
    assert "without that flag vLLM would refuse to start" in run("model --memory 16MiB").output
    assert (
        "the longest that fits" in run("model", WINDOWS | {"max_position_embeddings": 2**30}).output
    )


def test_a_number_of_blocks_sets_the_memory(case):
    assert case("--num-gpu-blocks-override 5000 -pp 3")["expect"]["plan"]["num_blocks"] == 5000


def test_each_stage_has_its_plan(run, case, tmp_path):
    output = run("model -pp 2 --html p.html", STATES).output
    assert "stage 0: 2 layers from layer 0" in output
    assert "stage 1: 2 layers from layer 2" in output
    assert output.count("no cache on this stage") == 4
    first, last = (case(f"-pp 2 --stage {n}", STATES)["expect"] for n in (0, 1))
    assert list(last["plan"]["pages"])[-1] == "model.layers.3.self_attn.attn"
    assert first["plan"]["capacity_tokens"] == last["plan"]["capacity_tokens"]
    assert output.count(f"capacity       {last['plan']['capacity_tokens']:,} tokens") == 2


def test_advice_suits_the_stage_that_needs_most(run):
    line = "model -pp 3 --max-len 65536 --memory"
    needed = int(run(f"{line} 1MiB").output.split("(--memory ")[1].split(")")[0])
    assert [run(f"{line} {n}").exit_code for n in (needed, needed - 1)] == [0, 1]


def test_what_is_not_modelled_stands_beside_the_capacity(run):
    lines = run("model --vllm-version 0.40.0").output.splitlines()
    (place,) = [n for n, line in enumerate(lines) if line.startswith("capacity")]
    assert lines[place + 2].startswith("not modelled   vLLM after 0.35")
