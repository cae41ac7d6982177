"""`plan --log` on logs as people paste them."""

from pathlib import Path

import pytest

MODEL = Path(__file__).parents[2] / "examples" / "qwen3.6-35b"
CLEAN = (MODEL / "startup.log").read_text("utf-8")
LINES = CLEAN.splitlines()
NOISE = (
    "Loading shards:  62%|██▍| 5/8\rLoading shards: 100%\n"
    "INFO Overriding num_gpu_blocks=0 with num_gpu_blocks_override=512\n"
    "INFO Engine 000: GPU KV cache usage: 3.1%, driver version 580.1\n"
)


def without(words):
    return "\n".join(line for line in LINES if words not in line)


@pytest.fixture
def explain(multikv, tmp_path):
    def explain(log, *flags):
        (tmp_path / "log").write_bytes(log if isinstance(log, bytes) else log.encode())
        return multikv("plan", MODEL, "--log", "log", *flags)

    return explain


PASTED = {
    "timestamps": "".join(f"2026-07-06T22:50:34.5Z vllm-1  | {line}\n" for line in LINES),
    "colours": CLEAN.replace("INFO", "\x1b[0;36mINFO\x1b[0;0m").replace(": 5", ": \x1b[1m5"),
    "ranks": "".join(f"(Worker_TP{n} pid={n}) {line}\n" for line in LINES for n in (0, 1)),
    "a rank with more": CLEAN + "(Worker_TP1 pid=9) Available KV cache memory: 6.4 GiB\n",
    "windows": CLEAN.replace("\n", "\r\n"),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "from a web page": CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
    "a stray byte": b"\xe2\x96\n" + CLEAN.encode(),
    "other lines": CLEAN.replace("\n", "\n" + NOISE),
    "settings last": "\n".join(LINES[2:] + LINES[:2]),
    "an earlier start": CLEAN.replace("5.98", "2.5").replace("567,", "237,") + CLEAN,
    "a later start, cut short": CLEAN + LINES[0].replace("fp8", "auto"),
    "objects among the arguments": CLEAN.replace(
        "{'max",
        "{'compilation_config': Config(mode=<Mode.A: 3>, sizes={'block_size': 5}),"
        " 'chat_template': \"it's }, 'tensor_parallel_size': 2\", 'max",
    ),
}


@pytest.mark.parametrize("log", PASTED.values(), ids=PASTED)
def test_a_pasted_log_reads_as_a_clean_one(explain, log):
    clean, pasted = explain(CLEAN), explain(log)
    assert (clean.exit_code, "they agree" in clean.output) == (0, True)
    assert (pasted.exit_code, pasted.output) == (0, clean.output)


@pytest.mark.parametrize(
    ("log", "missing"),
    [
        (without("Available"), ["Available KV cache memory"]),
        (without("GPU KV"), ["GPU KV cache size"]),
        ("\n".join(LINES[3:5]), ["Maximum concurrency"]),
        ("", ["Available KV cache memory", "GPU KV cache size"]),
    ],
)
def test_missing_lines_are_named(explain, log, missing):
    result = explain(log)
    assert result.exit_code == 2
    assert result.output.startswith("multikv: log: lacks the line")
    assert result.output.count("the line '") == len(missing)
    assert all(f"'{words}" in result.output for words in missing)


@pytest.mark.parametrize(
    ("old", "new"),
    [("567,978", "567,979"), ("5.98", "5.96"), ("2096", "2112"), ("4.33x", "4.35x")],
)
def test_any_other_figure_differs(explain, old, new):
    result = explain(CLEAN.replace(old, new))
    assert (result.exit_code, "they DIFFER" in result.output) == (1, True)


def test_a_flag_supplies_what_the_log_lacks(explain):
    bare = without("non-default")
    assert "it lacks 'non-default args'" in explain(bare).output
    assert explain(bare, "--kv-cache-dtype", "fp8", "--enable-prefix-caching").exit_code == 0
    assert explain(without("Available"), "--memory", "5.98GiB").exit_code == 0


def test_an_unmodelled_argument_is_said(explain):
    output = explain(CLEAN.replace("{'max", "{'use_replayssm': True, 'max")).output
    assert "not modelled   --use-replayssm" in output


def test_each_stage_has_its_own_memory(explain):
    stages = "(Worker_PP0) Available KV cache memory: 9.0 GiB\n(Worker_PP1) Available"
    log = CLEAN.replace("Available", stages).replace("size=1", "size=1, pipeline_parallel_size=2")
    output = explain(log).output
    assert "from layer 0, in 9.00 GiB" in output
    assert "from layer 20, in 5.98 GiB" in output


def test_the_size_after_warm_up_is_the_one_that_counts(explain):
    measured = "Memory after warmup: 1.0 GiB free; 299 KV cache blocks (5.98 GiB) fit within the"
    assert explain(CLEAN.replace("5.98", "7.1") + measured).exit_code == 0


def test_a_refusal_that_is_wrapped_or_cut_short(explain):
    refusal = (
        "max seq len (131072),\n(1.38 GiB KV cache is needed, which is larger than the available\n"
        "KV cache memory (1.0 GiB)."
    )
    result = explain("\n".join([*LINES[:2], refusal]))
    assert (result.exit_code, "they agree" in result.output) == (1, True)


def test_a_start_with_no_memory_left(explain):
    result = explain(
        "Available KV cache memory: -1.2 GiB\nNo available memory for the cache blocks"
    )
    assert (result.exit_code, "no memory left" in result.output) == (1, True)


def test_a_topology_has_no_log(multikv, save, small):
    result = multikv("plan", save("t.json", small), "--log", MODEL / "startup.log")
    assert (result.exit_code, "--log: needs a config" in result.output) == (2, True)
