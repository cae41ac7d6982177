"""Workloads on schedulers: in Python, through the protocol, and from stored cases."""

import os
import shlex
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import faulty_schedulers
import pytest

from multikv_conformance.backends.candidate import THE_REFERENCE, Candidate, Completed
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.files import case_text
from multikv_conformance.golden.shipped import FOLDER
from multikv_conformance.runner.explore import Exploration
from multikv_conformance.runner.named import Named
from multikv_conformance.suite.catalogue import catalogue
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.behaviours import BEHAVIOURS
from multikv_conformance.verdict.finding import Mismatch
from multikv_conformance.verdict.ratios import warnings_of
from multikv_contract import Case, Serving, Submit, Tick, Workload
from multikv_contract.formats import from_json
from multikv_contract.json_text import parse_json
from multikv_models.miniatures import MINIATURES
from multikv_reference.allocate import ListAllocator

SERVE = f"{shlex.quote(sys.executable)} -m multikv_cli serve --backend"
CHECKERS = {
    "IgnoresSalt": "reads",
    "IgnoresAdapter": "reads",
    "IgnoresMedia": "reads",
    "IgnoresHitLimit": "progress",
    "IgnoresStop": "progress",
    "KeepsCacheAtReset": "reads",
    "LoadsBesideSteps": "transfers",
    "UsesFailedLoad": "reads",
    "FreesUnderSend": "leaks transfers",
    "LeaksOnAbort": "leaks progress",
    "ForgetsThePreempted": "progress",
    "PadsIntoBlockOne": "writes reads",
    "BreaksItsPromise": "reuse",
    "Crashes": "progress",
    "NeverSteps": "progress",
}


def candidate_of(part):
    return Candidate(Completed(part, "mine"), ("--backend", "mine"))


def first_failure(candidate):
    checks = catalogue(candidate, Settings((), levels=("allocate",)))
    results = (c.result("exact") for c in checks if c.case.startswith("generated/allocate/work"))
    return next(result for result in results if result.status != "passed")


@pytest.mark.parametrize(("name", "checker"), CHECKERS.items())
def test_a_broken_rule_is_caught_shrunk_and_replayed(multikv, tmp_path, name, checker):
    result = first_failure(candidate_of(getattr(faulty_schedulers, name)()))
    assert result.finding.checker in checker.split()
    assert len(result.reproducer.workload.requests) <= 4
    (tmp_path / "case.json").write_text(case_text(result.reproducer))
    again = multikv("golden", "check", "case.json", "--backend", f"faulty_schedulers:{name}")
    assert (again.exit_code, result.finding.difference in again.output) == (1, True)
    for backend in ("reference", "optimized", "reference:scheduler"):
        right = multikv("golden", "check", "case.json", "--backend", backend)
        assert (right.exit_code, "steps" in right.output) == (0, True)


def test_a_crash_says_where_and_after_what():
    finding = first_failure(candidate_of(faulty_schedulers.Crashes())).finding
    assert any(line.endswith(", in _accept") for line in finding.log)
    assert finding.changes[-1].startswith("step ")


@pytest.mark.parametrize("backend", ["reference", "optimized:numba"])
def test_the_references_scheduler_shows_every_behaviour_on_either_allocator(backend):
    notes = Exploration(load_candidate(("--backend", backend)), "exact", 1).workloads(150)
    assert [name for name in BEHAVIOURS if not notes.seen[name]] == ["lost hits"]
    assert (notes.warnings, notes.seen["cases"]) == ([], 150)


def test_an_allocator_with_the_references_ids_must_give_its_trace():
    class Wasteful(ListAllocator):
        def admit(self, request, prompt):
            return super().admit(request, prompt[:1])

    class Backend:
        allocator = Wasteful

    with pytest.raises(Mismatch, match="the reference's trace"):
        Exploration(candidate_of(Backend()), "exact", 0).workloads(30)
    Backend.block_ids = "own"
    exploration = Exploration(candidate_of(Backend()), "exact", 0)
    assert exploration.workloads(30).seen["cases"] == 30
    assert warnings_of(exploration.life_cycles("allocate", 10, 25))[0].startswith("lost reuse")


def test_a_scheduler_gets_only_what_it_can_do():
    class Plain(faulty_schedulers.Faulty):
        abilities = ("salt",)

    seen = Exploration(candidate_of(Plain()), "exact", 0).workloads(60).seen
    special = "overlapped steps", "rejected drafts", "lookahead slots", "loads", "sends", "resets"
    assert (seen["cases"], [name for name in special if seen[name]]) == (60, [])


def test_through_the_protocol_a_run_sees_the_same(monkeypatch):
    with closing(load_candidate(("--exec", f"{SERVE} reference:scheduler"))) as engine:
        assert engine.backend.schedules
        served = Exploration(engine, "exact", 3).workloads(12)
    assert served == Exploration(THE_REFERENCE, "exact", 3).workloads(12)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    with closing(load_candidate(("--exec", f"{SERVE} faulty_schedulers:IgnoresSalt"))) as engine:
        assert "under another identity" in first_failure(engine).finding.difference


def test_stored_events_replay_as_a_workload(multikv):
    path = FOLDER / "glm-miniature.json"
    result = multikv("golden", "check", path, "--backend", "reference:scheduler")
    assert (result.exit_code, " hits" in result.output) == (0, True)
    assert multikv("golden", "check", path, "--backend", "faulty_schedulers:NeverSteps").exit_code


def test_kept_traces_pass_the_audit_and_show_a_failure(multikv, tmp_path):
    def kept(backend):
        cases = ["--case", "glm-ring/allocate/workloads-0", "--case", "glm-ring/allocate/mixed-*"]
        words = ["check", "--backend", backend, *cases, "-n", "0", "--traces", backend[:6]]
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
        done = subprocess.run(
            [sys.executable, "-m", "multikv_cli", *words],
            cwd=tmp_path,
            env=env,
            capture_output=True,
        )
        return done.returncode, multikv("audit", *sorted((tmp_path / backend[:6]).iterdir()))

    status, audited = kept("reference")
    assert (status, audited.exit_code, "11 passed" in audited.output) == (0, 0, True)
    status, audited = kept("faulty_schedulers:PadsIntoBlockOne")
    assert (status, audited.exit_code, "padding" in audited.output) == (1, 1, True)


SUBMIT = {"op": "submit", "request": "a", "prompt": [1, 2, 3], "output": [4]}


@pytest.mark.parametrize(
    ("actions", "words"),
    [
        ([], "workload.actions: submit no request"),
        ([SUBMIT, SUBMIT], "workload.actions[1].request: is submitted twice"),
        ([SUBMIT | {"output": []}], "workload.actions[0].output: is empty"),
        ([SUBMIT | {"output": [4] * 6}], "reaches 9 tokens, which is past max_len"),
        ([SUBMIT | {"media": [{"id": "x", "offset": 2, "length": 2}]}], "media[0]: must lie"),
        ([SUBMIT, {"op": "tik"}], "did you mean 'tick'?"),
    ],
)
def test_a_malformed_workload(multikv, save, small, actions, words):
    options = {"policy": "published", "layout": "block", "memory_bytes": 2**16, "max_len": 8}
    case = {"multikv": 1, "topology": small, "options": options, "workload": {"actions": actions}}
    result = multikv("golden", "check", save("case.json", case))
    assert (result.exit_code, words in result.output) == (2, True)


def test_golden_update_keeps_a_workload(multikv, save, small):
    options = {"policy": "published", "layout": "block", "memory_bytes": 2**16, "max_len": 8}
    case = {"multikv": 1, "topology": small, "options": options, "workload": {"actions": [SUBMIT]}}
    path = save("case.json", case)
    assert multikv("golden", "update", path).exit_code == 0
    updated = from_json(Case, parse_json(path.read_text()))
    assert (updated.workload, list(updated.expect)) == (
        from_json(Case, case).workload,
        ["plan", "index"],
    )
    assert multikv("golden", "check", path, "--backend", "faulty_schedulers:NeverSteps").exit_code


def test_many_sends_that_outlast_their_requests_are_no_leak():
    sends = tuple(Submit(f"r{n}", (4,), (7,), sends=True) for n in range(12))
    workload = Workload(serving=Serving(transfers=True, max_requests=12), actions=(*sends, Tick()))
    named = Named(MINIATURES["glm-miniature"].topology).trial()
    options = replace(named.case.options, memory_bytes=2**24)
    trial = replace(named, case=replace(named.case, options=options, workload=workload, events=()))
    assert trial.run("allocate").seen["sends"] == 12
