"""The figures of public start-up logs, from the launch lines that gave them."""

import json

import geometry
import pytest

MTP = """--speculative-config {"method":"mtp","num_speculative_tokens":%d}"""
MINIMAX = geometry.model("llama", 62, 48, 196608, num_key_value_heads=8, head_dim=128)
GRANITE = geometry.model("granite", 64, 32, 131072, num_key_value_heads=8, head_dim=128)
NEMOTRON_SUPER = geometry.NEMOTRON_NANO | {
    "num_hidden_layers": 48,
    "hybrid_override_pattern": "MMMMM*" * 8,
    "mamba_num_heads": 128,
}
KIMI_LINEAR = geometry.KIMI_K3 | {
    "num_hidden_layers": 27,
    "linear_attn_config": geometry.kimi_delta(32, kda_layers=[n for n in range(1, 27) if n % 4]),
}
OLD_QWEN = "--vllm-version 0.27.1 --enable-prefix-caching --kv-cache-dtype fp8"


def started(tokens, max_len, gib=None):
    memory = f"Available KV cache memory: {gib} GiB\n" if gib else ""
    times = f"Maximum concurrency for {max_len:,} tokens per request: {tokens / max_len:.2f}x"
    return f"{memory}GPU KV cache size: {tokens:,} tokens, {times}"


def refused(max_len, needed, gib, longest):
    return (
        f"max seq len ({max_len}), ({needed} GiB KV cache is needed, which is larger than the"
        f" available KV cache memory ({gib} GiB). Based on the available memory, the estimated"
        f" maximum model length is {longest}."
    )


@pytest.fixture
def explain(multikv, save, tmp_path):
    def explain(config, flags, log):
        (tmp_path / "log").write_text(log)
        return multikv("plan", save("c.json", config), "--log", "log", *flags.split()).output

    return explain


@pytest.mark.parametrize(
    ("config", "flags", "log"),
    [
        (geometry.DEEPSEEK_V4_FLASH, "--gpu H200", started(1_513_358, 131072, 77.53)),
        (
            geometry.DEEPSEEK_V4_FLASH,
            "--vllm-version 0.22.0 -tp 2 --max-num-batched-tokens 16384",
            refused(30000, 6.66, 5.44, 13528),
        ),
        (geometry.QWEN_27B, "-tp 2 --vllm-version 0.32.0rc1", started(492_830, 262144, 15.52)),
        (geometry.QWEN_27B, "--vllm-version 0.32.0rc1", refused(262144, 16.5, 9.49, 147264)),
        (
            geometry.QWEN_27B,
            "--vllm-version 0.26 --gpu A100 --enable-prefix-caching",
            started(246_735, 225280, 15.45),
        ),
        (geometry.QWEN_35B, OLD_QWEN, started(569_878, 131072, 6.01)),
        (geometry.QWEN_35B, OLD_QWEN, started(567_978, 131072, 5.98)),
        (geometry.QWEN_27B, f"{OLD_QWEN} -tp 2", started(302_921, 131072, 4.99)),
        (geometry.QWEN_27B, f"{OLD_QWEN} -tp 2 {MTP % 3}", started(300_220, 262144, 5.33)),
        (geometry.QWEN_27B, f"{OLD_QWEN} -tp 2 {MTP % 3}", started(623_873, 262144, 11.05)),
        (
            geometry.QWEN_FLASH_NEXT,
            f"--vllm-version 0.29.1rc1 {MTP % 2}",
            started(307_041, 262144, 8.69),
        ),
        (
            geometry.GLM_5_2,
            f"-tp 8 -dcp 4 --kv-cache-dtype fp8_ds_mla {MTP % 3} --kv-cache-memory 46170898432",
            started(3_374_336, 1048576),
        ),
        (
            geometry.DEEPSEEK_V3,
            "--vllm-version 0.19.1 --gpu B300 --block-size 32",
            started(2_032_480, 163840, 133.02),
        ),
        (
            NEMOTRON_SUPER,
            "--vllm-version 0.29 --gpu GB10 --kv-cache-dtype fp8 --kv-cache-memory-bytes 6G",
            started(1_179_648, 262144),
        ),
        (GRANITE, "--vllm-version 0.30 --kv-cache-memory 35433480192", started(135_168, 131072)),
        (MINIMAX, "--vllm-version 0.29.1rc1 -tp 2", refused(196608, 23.25, 22.5, 190272)),
    ],
)
def test_a_public_log_is_matched(explain, config, flags, log):
    assert "they agree" in explain(config, flags, log)


@pytest.mark.parametrize(
    ("config", "flags", "log", "cause"),
    [
        (
            geometry.QWEN_27B,
            "--vllm-version 0.27.1",
            started(292_522, 4096, 41.03),
            "--enable-prefix-caching",
        ),
        (
            geometry.QWEN_FLASH_NEXT,
            "-tp 4 -pp 2 --vllm-version 0.28",
            started(1_676_933, 262144, 10.35),
            "--mamba-ssm-cache-dtype bfloat16",
        ),
        (
            geometry.GEMMA_26B,
            "--vllm-version 0.20.2 --kv-cache-dtype fp8",
            started(193_624, 32768, 11.67),
            "--max-num-batched-tokens 16384",
        ),
        (  # before 0.20 the tokens and the concurrency are two witnesses of one number of blocks
            geometry.QWEN_27B,
            "--vllm-version 0.19.0 --memory 40GiB",
            "GPU KV cache size: 290,864 tokens\nconcurrency for 32,768 tokens per request: 33.04x",
            "71.01 GiB of memory",
        ),
    ],
)
def test_the_setting_that_a_report_left_out_is_found(explain, config, flags, log, cause):
    output = explain(config, flags, log)
    assert "they DIFFER" in output
    assert f"{cause} would account for it" in output


@pytest.mark.parametrize(
    ("config", "flags", "block"),
    [
        (geometry.QWEN_27B, "-tp 2", 832),
        (geometry.QWEN_FLASH_NEXT, "-tp 4 --vllm-version 0.29", 784),
        (geometry.GLM_5_3_FLASH, "-tp 4 --vllm-version 0.30", 1152),
        (KIMI_LINEAR, "-tp 2 --vllm-version 0.26", 944),
    ],
)
def test_a_logged_block_size(multikv, save, config, flags, block):
    printed = json.loads(multikv("topology", save("c.json", config), *flags.split()).output)
    assert max(cache["block_tokens"] for cache in printed["caches"]) == block
