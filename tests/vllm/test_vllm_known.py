"""Each known kind has a reproducer that shows it, and hides no other failure."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from multikv_conformance.backends.candidate import THE_REFERENCE
from multikv_conformance.backends.vllm.known import IN_KERNELS, KINDS, REPRODUCERS, KnownFailure
from multikv_conformance.golden.check import golden_trial, load_cases
from multikv_conformance.runner.named import Named
from multikv_conformance.runner.survey import level_of, reproduce, survey
from multikv_conformance.verdict.finding import Mismatch
from multikv_conformance.verdict.standing import exit_status
from multikv_contract import Unsupported
from multikv_models.miniatures import MINIATURES

SCRIPTS = Path(__file__).parents[2] / "reproducers" / "vllm"
# The policy `vllm` gives this plan too, so it equals vLLM's and fails only the invariants.
SHARED = "overlapping-strides"
OTHERS = [kind for kind in KINDS if kind not in IN_KERNELS]  # test_vllm_kernels.py has those
RUN_EACH = """
import runpy, sys
for path in sys.argv[1:]:
    print(runpy.run_path(path)["main"]())
"""


def replay(kind, candidate):
    (case,) = load_cases(REPRODUCERS / f"{kind}.json").values()
    golden_trial(case, candidate).run(level_of(kind, case))


def test_each_kind_has_a_golden_file():
    assert {path.stem for path in REPRODUCERS.iterdir()} == set(KINDS)


def test_the_reference_fails_only_the_plan_that_it_shares():
    failed = []
    for kind in KINDS:
        try:
            replay(kind, THE_REFERENCE)
        except Mismatch:
            failed.append(kind)
    assert failed == [SHARED]


@pytest.mark.parametrize("kind", OTHERS)
def test_a_reproducer_fails_and_is_recognised(vllm_candidate, kind):
    assert reproduce(kind).status == "known"
    with pytest.raises(Unsupported) as raised:
        replay(kind, vllm_candidate)
    assert str(raised.value) == str(KnownFailure(kind))


def test_a_script_shows_each_without_multikv(real_vllm):
    """They share one process, for vLLM takes seconds to import."""
    paths = [SCRIPTS / f"{kind.replace('-', '_')}.py" for kind in OTHERS]
    assert [path for path in paths if "multikv" in path.read_text()] == []
    env = os.environ | {"VLLM_TARGET_DEVICE": "empty", "VLLM_LOGGING_LEVEL": "FATAL"}
    paths.sort(key=lambda path: "TRITON_INTERPRET" not in path.read_text())  # before vLLM's import
    command = [sys.executable, "-c", RUN_EACH, *paths]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    words = re.findall(r"^(FAULT|ok|\d$)", done.stdout, re.MULTILINE)
    assert words == ["FAULT", "1"] * len(paths), done.stdout + done.stderr


def test_a_known_symptom_on_other_input_fails(real_vllm, vllm_candidate, monkeypatch):
    planning = real_vllm.get_kv_cache_configs.__globals__
    whole = planning["get_kv_cache_groups"]
    monkeypatch.setitem(planning, "get_kv_cache_groups", lambda *given: whole(*given)[1:])
    with pytest.raises(Mismatch, match="miss layers"):
        Named(MINIATURES["glm-miniature"].topology, "vllm").trial(vllm_candidate).run("plan")


def test_a_changed_packer_fails_exactly_and_passes_by_invariants(real_vllm, monkeypatch, tmp_path):
    planning = real_vllm.get_kv_cache_configs.__globals__
    whole = planning["get_kv_cache_groups"]
    monkeypatch.setitem(planning, "get_kv_cache_groups", lambda *given: whole(*given)[::-1])
    exact = survey(30, 3, "exact", 0, tmp_path)
    assert [result.level for result in exact.findings] == ["plan"]
    assert (tmp_path / "vllm-plan.json").exists()
    assert exit_status(survey(30, 3, "invariants", 0, tmp_path)) == 0
