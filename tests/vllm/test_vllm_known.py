"""Each known kind has a reproducer that shows it, and hides no other failure."""

import runpy
from pathlib import Path

import pytest

from multikv_conformance.backends.candidate import THE_REFERENCE
from multikv_conformance.backends.vllm.known import KINDS, REPRODUCERS, KnownFailure
from multikv_conformance.golden.check import golden_trial, load_cases
from multikv_conformance.runner.named import Named
from multikv_conformance.runner.survey import reproduce, survey
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Unsupported
from multikv_models.miniatures import MINIATURES

SCRIPTS = Path(__file__).parents[2] / "reproducers" / "vllm"
# The policy `vllm` gives this plan too, so it equals vLLM's and fails only the invariants.
SHARED = "overlapping-strides"


def replay(kind, candidate):
    (case,) = load_cases(REPRODUCERS / f"{kind}.json").values()
    golden_trial(case, candidate).run("allocate" if case.events or case.workload else "plan")


def test_kinds_reproducers_and_manual_agree():
    manual = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()
    assert {path.stem for path in REPRODUCERS.iterdir()} == set(KINDS)
    assert [kind for kind in KINDS if f"### {kind}\n" not in manual] == []


def test_the_reference_fails_only_the_plan_that_it_shares():
    failed = []
    for kind in KINDS:
        try:
            replay(kind, THE_REFERENCE)
        except Mismatch:
            failed.append(kind)
    assert failed == [SHARED]


@pytest.mark.parametrize("kind", KINDS)
def test_a_reproducer_fails_and_is_recognised(vllm_candidate, kind):
    assert reproduce(kind).status == "known"
    with pytest.raises(Mismatch if kind == SHARED else Unsupported) as raised:
        replay(kind, vllm_candidate)
    assert kind == SHARED or str(raised.value) == str(KnownFailure(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_a_script_shows_it_without_multikv(real_vllm, kind, capsys):
    path = SCRIPTS / f"{kind.replace('-', '_')}.py"
    assert "multikv" not in path.read_text()
    with pytest.raises(SystemExit) as status:
        runpy.run_path(str(path), run_name="__main__")
    assert (status.value.code, "FAULT: " in capsys.readouterr().out) == (1, True)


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
    assert survey(30, 3, "invariants", 0, tmp_path).passed
