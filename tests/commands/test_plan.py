import json
import os
import re
import subprocess
import sys

import pytest

from multikv_cli.explain.figures import Explanation
from multikv_conformance import measures
from multikv_conformance.cases.topologies import AWKWARD, PROMOTED
from multikv_conformance.runner.named import Named
from multikv_models.miniatures import MINIATURES

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def test_the_figures_for_people(multikv, save, small):
    output = multikv("plan", save("t.json", small), "--policy", "vllm", "--max-len", "64").output
    blocks = 40 * 2**30 // 768
    for line in (
        "vLLM 0.35.0",
        "3 caches in 2 groups",
        f"{blocks:,} of 768 bytes",
        f"{int(blocks / 17 * 64):,} tokens",
        f"full requests  {(blocks - 1) // 17:,} of 64 tokens",
        f"waste          {17 * 768 / (16 * 768 + 64):.3f}",
        "packed, whole bucket",
        "block 2,796,203 is the first whose byte offset overflows int32",
    ):
        assert line in output
    assert 2_796_202 * 768 < 2**31 <= 2_796_203 * 768
    assert re.search(r"unfilled blocks +704 ", output)


@pytest.mark.parametrize(
    ("named", "cause"),
    [
        (
            Named(PROMOTED, "vllm", options={"hybrid": False, "step_tokens": 4}),
            "keeping more than is read",
        ),
        (Named(PROMOTED, "vllm", "layer", options={"step_tokens": 4}), "changed block size"),
        (Named(AWKWARD, "optimal"), "declared padding"),
        (Named(MINIATURES["glm-deep"].topology, layout="pools"), "content"),
    ],
)
def test_the_causes_add_up(named, cause):
    trial = named.trial()
    causes = Explanation(trial.case, trial.plan).causes()
    assert causes[cause] > 0
    assert sum(causes.values()) == measures.request_bytes(trial.plan)


@pytest.mark.parametrize("limit", [5, 6, None])
def test_no_exhaustive_plan_is_below_the_floor(limit):
    trial = Named(AWKWARD, "optimal", options={"max_groups": limit}).trial()
    explanation = Explanation(trial.case, trial.plan)
    assert 1 < explanation.floor() <= explanation.waste


@pytest.mark.parametrize("layout", ["block", "pools"])
def test_too_little_memory_says_what_would_do(multikv, save, small, layout):
    plan = ["plan", save("t.json", small), "--layout", layout]
    result = multikv(*plan, "--memory", "8KiB", "--max-len", "64")
    assert result.exit_code == 1
    memory, length = map(int, re.search(r"--memory (\d+).*--max-len (\d+)", result.output).groups())
    tries = [(memory, 64), (memory - 1, 64), (8192, length), (8192, length + 1)]
    assert [multikv(*plan, "--memory", m, "--max-len", n).exit_code for m, n in tries] == [
        0,
        1,
        0,
        1,
    ]
    assert "No --max-len fits" in multikv(*plan, "--memory", "100").output


@pytest.mark.parametrize("memory", ["1MiB", "100"])
def test_json_is_a_golden_case(multikv, tmp_path, save, small, memory):
    result = multikv("plan", save("t.json", small), "--json", "--memory", memory, "--max-len", "64")
    case = json.loads(result.stdout)
    assert case["options"]["layout"] == "pools"
    assert (result.exit_code, list(case["expect"])) in ((0, ["plan", "index"]), (1, ["error"]))
    assert multikv("golden", "check", save("g.json", case), "--backend", "reference").exit_code == 0


def test_a_name_stays_text(multikv, tmp_path, save, small):
    name = '<script>"&\x1b[2J\n[bold]'
    small["name"] = small["caches"][0]["name"] = small["groups"][0][0] = name
    result = multikv("plan", save("t.json", small), "--html", "plan.html")
    assert result.output.count('<script>"&\\x1b[2J\\n[bold]') == 2
    page = (tmp_path / "plan.html").read_text()
    assert 'title="&lt;script&gt;&#34;&amp;' in page
    assert not re.search("<script|\x1b|src=|href=", page)


def test_a_models_folder_becomes_a_topology_that_plans_the_same(multikv, tmp_path, save):
    folder = save("my model/config.json", LLAMA).parent
    printed = json.loads(multikv("topology", folder, "--tp", "2", "--kv-dtype", "fp8").output)
    assert (printed["name"], printed["caches"][0]["heads"]) == ("my model", 1)
    as_a_topology = ["--layout=block", "--step-tokens=2048", "--no-enable-prefix-caching"]
    direct = multikv("plan", folder, "--tp", "2", "--kv-dtype", "fp8", "--json", *as_a_topology)
    assert (
        direct.output
        == multikv("plan", save("t.json", printed), "--max-len", "1k", "--json").output
    )
    assert "--tp: applies to a config" in multikv("plan", "t.json", "--tp", "2").output


@pytest.mark.parametrize("memory", ["40G", "-1", "0", "1.5", "lots", "4,0GiB", "9" * 30])
def test_a_size_that_is_not_clear_is_refused(multikv, save, small, memory):
    result = multikv("plan", save("t.json", small), "--memory", memory)
    assert result.exit_code == 2
    assert "--memory" in result.output


@pytest.mark.parametrize("backend", ["reference", "optimized"])
def test_planning_imports_nothing_heavy(save, small, backend):
    words = [
        "-X",
        "importtime",
        "-m",
        "multikv_cli",
        "plan",
        save("t.json", small),
        "--backend",
        backend,
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "click" in imported
    assert not imported & {"torch", "numba", "numpy", "triton", "transformers", "pytest"}


def test_diff_of_two_plans_and_of_a_folder(multikv, save, small):
    def recorded(name):
        return save(name, json.loads(multikv("plan", save("t.json", small), "--json").stdout))

    before = recorded("before.json")
    assert multikv("diff", before, before).exit_code == 0
    small["groups"] = [["a"], ["s"], ["b"]]
    result = multikv("diff", before, recorded("after.json"))
    assert result.exit_code == 1
    assert "cache b moved from group 0 to 2" in result.output

    save("models/llama.json", LLAMA)
    save("models/small.json", small)
    folder = save("models/unknown.json", {"model_type": "unheard_of"}).parent
    result = multikv("diff", folder, "--backend", "reference", "--backend", "optimized")
    assert result.exit_code == 0
    assert "skipped unknown.json" in result.output
    result = multikv("diff", folder, "--policy", "published", "--policy", "vllm")
    assert result.exit_code == 1
    assert re.search(r"small.json +3 → 2", result.output)


BACKENDS = ("--backend", "reference", "--backend", "optimized")


def test_two_refusals_are_not_the_same_plans(multikv, save, small):
    topology = save("t.json", small)
    result = multikv("diff", topology, *BACKENDS, "--memory=1000")
    assert result.exit_code == 1
    assert "Both plans were refused" in result.output
    assert result.output.count("out_of_memory: one request") == 2
    recorded = multikv("plan", topology, "--json", "--memory=1000").stdout
    refusal = save("refusal.json", json.loads(recorded))
    result = multikv("diff", refusal, refusal)
    assert (result.exit_code, result.output.count("out_of_memory: as the file")) == (1, 2)


def test_a_folder_shows_refusals_and_needs_a_compared_plan(multikv, save, small):
    folder = save("models/unequal.json", small).parent
    result = multikv("diff", folder, *BACKENDS, "--layout=layer")
    assert (result.exit_code, "nothing was compared" in result.output) == (1, True)
    save("models/llama.json", LLAMA)
    result = multikv("diff", folder, *BACKENDS, "--layout=layer")
    assert result.exit_code == 0
    assert re.search(r"unequal.json +incompatible_pages .* both refused", result.output)
    assert result.output.count("incompatible_pages: ") == 2


LEAVING = """
import sys
from multikv_contract import OutOfMemory
from multikv_reference import ReferenceBackend

class InPlan(ReferenceBackend):
    def plan(self, topology, options): sys.exit(0)

class InAdvice(ReferenceBackend):
    def plan(self, topology, options):
        if options.memory_bytes < 2**64: raise OutOfMemory("too little")
        sys.exit(0)

class InIndex(ReferenceBackend):
    def index(self, topology, plan): sys.exit(0)

class InEntries(ReferenceBackend):
    def index(self, topology, plan): return self
    def __getattr__(self, name):
        if name in ("entries", "resolve", "size"): sys.exit(0)
        raise AttributeError(name)
"""


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("InPlan", "diff t.json --backend reference"),
        ("InPlan", "diff . --backend reference"),
        *((name, "plan t.json") for name in ("InPlan", "InAdvice", "InIndex", "InEntries")),
        ("InEntries", "plan t.json --json"),
        ("InEntries", "plan t.json --html t.html"),
    ],
)
def test_a_plug_in_that_exits_is_a_failure(multikv, save, small, name, words):
    save("t.json", small).with_name("leaving.py").write_text(LEAVING)
    result = multikv(*words.split(), "--backend", f"leaving:{name}")
    assert (result.exit_code, "SystemExit" in result.output) == (1, True), result.output
