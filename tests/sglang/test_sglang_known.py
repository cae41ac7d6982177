"""Each known kind has a saved case and a script that show it, and hides no other failure."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest

from multikv_conformance.backends.candidate import THE_REFERENCE
from multikv_conformance.backends.sglang.known import CASES, KINDS, known_failure
from multikv_conformance.golden.check import load_cases
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.finding import Mismatch

SCRIPTS = Path(__file__).parents[2] / "reproducers" / "sglang"
CAUSES_GONE = {
    "state-off-page": {"settings": {}},
    "session-aborted": {"settings": {"session": "plain"}},
    "session-draft-row": {"settings": {"session": "plain"}},
    "session-state-uncleared": {
        "settings": {"page_size": 1, "session": "radix", "SGLANG_TEST_RETRACT_INTERVAL": 7}
    },
    "session-state-ahead": {"settings": {"session": "plain", "SGLANG_TEST_RETRACT_INTERVAL": 7}},
    "sessions-fill-pool": {"settings": {"session": "plain"}},
    "session-dfs-weight": {"settings": {"schedule_policy": "lpm"}},
    "session-preempted": {"priorities": False, "max_requests": 2},
    "state-tracked-twice": {"settings": {}},
    "window-chunks-stuck": {"settings": {}},
    "window-decode-aborted": {"settings": {}},
    "window-hit-stuck": {"settings": {}},
}


def saved(kind):
    (case,) = load_cases(CASES / f"{kind}.json").values()
    return case


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_passes_a_saved_case(kind):
    assert Trial(saved(kind), THE_REFERENCE).run("allocate").seen["steps"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_failure_is_known_only_on_the_input_that_causes_it(strict, kind):
    case = saved(kind)
    with pytest.raises(Mismatch) as failure:
        Trial(case, strict).run("allocate")
    assert f" {kind}: " in known_failure(case, failure.value.finding)

    serving = replace(case.workload.serving, **CAUSES_GONE[kind])
    other = replace(case, workload=replace(case.workload, serving=serving))
    assert Trial(other, strict).run("allocate").seen["steps"]
    assert known_failure(other, failure.value.finding) is None


@pytest.mark.parametrize("kind", KINDS)
def test_a_script_shows_it_without_multikv(real_sglang, kind, monkeypatch, capsys):
    monkeypatch.syspath_prepend(SCRIPTS)
    assert runpy.run_path(SCRIPTS / f"{kind.replace('-', '_')}.py")["main"]() == 1
    assert capsys.readouterr().out.startswith("FAULT")
