"""What a run may call "passed", in every report and in its exit status."""

import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from multikv_conformance.cases.pressure import small_models
from multikv_conformance.files import case_text
from multikv_conformance.golden.record import recorded
from multikv_conformance.runner.named import Named
from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.worker import Worker
from multikv_conformance.verdict.results import Run
from multikv_conformance.verdict.standing import standings

FILES = "--junit r.xml --markdown r.md --html r.html"
FEW = "--case glm-miniature/plan"
HOLLOW = "--backend hollow_backends:"
TRACE = Path(__file__).parents[2] / "examples/trace.jsonl"


@pytest.fixture(autouse=True)
def _plug_ins(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)


def judged(*backends, only="", **settings):
    """Each backend's standing, and the results. To save time, `only` some checks may run."""
    names = (name if name == "reference" else f"hollow_backends:{name}" for name in backends)
    worker = Worker(Settings(tuple(("--backend", name) for name in names), **settings))
    results = [worker.run(check) for check in worker.checks() if re.match(only, check.case)]
    return *standings(Run(results, {}, [], 0.0, worker.scopes())), results


def assert_everywhere(done, folder, verdict, status, words):
    xml, markdown, page = ((folder / f"r.{end}").read_text() for end in ("xml", "md", "html"))
    assert done.returncode == status, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith(f"{verdict}: ")
    assert markdown.startswith(f"## multikv conformance: {verdict}\n")
    assert f'class="{"bad" if status else "good"}">{verdict}: ' in page
    suite = ElementTree.fromstring(xml).find("testsuite")
    assert suite.find("properties/property[@name='verdict']").get("value") == verdict
    assert int(suite.get("failures")) == len(suite.findall("testcase/failure"))
    assert bool(int(suite.get("failures"))) == bool(status)
    for report in (done.stdout, xml, markdown, page):
        assert words in report


@pytest.mark.parametrize(
    ("arguments", "verdict", "status", "words"),
    [
        (f"{HOLLOW}OwnIds --case glm-miniature/allocate/mixed* --strict", "passed", 0, " hits"),
        (f"{HOLLOW}HalfTheMemory {FEW}", "passed, with gaps", 0, "capacity is 49% of"),
        (f"{HOLLOW}HalfTheMemory {FEW} --strict", "passed, with gaps", 1, "capacity is 49% of"),
        (f"{HOLLOW}NeverPlans {FEW}", "inconclusive", 1, "nothing was checked"),
        (f"{HOLLOW}Packer --case no-such-row", "inconclusive", 1, "matches no check"),
        (f"{HOLLOW}AlwaysRaises {FEW}", "failed", 1, "RuntimeError"),
    ],
)
def test_a_verdict_of_check(run, tmp_path, arguments, verdict, status, words):
    done = run(f"multikv check {arguments} {FILES}")
    assert_everywhere(done, tmp_path, verdict, status, words)


@pytest.mark.parametrize(("option", "status"), [("", 0), ("--strict", 1)])
def test_a_trace_with_no_hit_has_gaps(run, tmp_path, option, status):
    (tmp_path / "t.jsonl").write_text("".join(TRACE.read_text().splitlines(keepends=True)[:3]))
    done = run(f"multikv audit t.jsonl {option} {FILES}")
    assert_everywhere(done, tmp_path, "passed, with gaps", status, "not seen: hits; shared blocks")


@pytest.fixture
def golden(tmp_path):
    """Writes a recorded case of hits on states, after a change to its JSON."""
    topology = next(each for each in small_models() if each.name == "all-state-equal")
    case = Named(topology, scenario="prefix-hit").trial().case
    case = recorded(replace(case, expect={"allocate": [{"hit": 0}] * len(case.events)}))

    def write(change=lambda case: None):
        value = json.loads(case_text(case))
        change(value)
        (tmp_path / "g.json").write_text(json.dumps(value))
        return tmp_path / "g.json"

    return write


def test_golden_check_has_the_same_verdicts(run, tmp_path, golden):
    golden()
    done = run(f"multikv golden check g.json {HOLLOW}NoHitsOnStates --strict {FILES}")
    assert_everywhere(done, tmp_path, "passed, with gaps", 1, "hits cover 0% of")


@pytest.mark.parametrize(
    ("backend", "change", "status"),
    [
        ("OwnIds", lambda case: None, 0),
        ("OwnIds", lambda case: case["expect"]["allocate"][4].update(hit=999), 1),
        ("OwnIds", lambda case: case["expect"]["allocate"][0].update(error="too_long"), 1),
        ("OwnIds", lambda case: case["expect"]["allocate"][1].update(starts=[3]), 1),
        ("OwnIds", lambda case: case["expect"]["allocate"][1].update(slots=[[7]]), 0),
        ("NoHitsOnStates", lambda case: None, 0),
        ("NoHitsOnStates", lambda case: case.update(source="my engine"), 1),
    ],
)
def test_own_block_ids_excuse_only_block_ids(multikv, golden, backend, change, status):
    result = multikv("golden", "check", golden(change), "--backend", f"hollow_backends:{backend}")
    assert result.exit_code == status, result.output


def test_a_scheduler_does_not_pass_an_allocator_s_answers_in_silence(multikv, golden):
    path = golden(lambda case: case["expect"]["allocate"][4].update(hit=999))
    result = multikv("golden", "check", path, "--backend", "reference:scheduler", "--strict")
    assert (result.exit_code, "expect.allocate" in result.output) == (1, True)


def test_the_reference_s_plan_is_no_pass_for_a_packer():
    standing, results = judged("NeverPlans", cases=("glm-miniature/forward/short-*",))
    assert (standing.verdict, {r.reason for r in results}) == ("inconclusive", {"not written yet"})


def test_trivial_cases_are_no_pass():
    standing, results = judged("SingleCaches", levels=("plan",))
    assert any(result.status == "passed" for result in results)
    assert standing.doubts[0] == "no miniature ran at the level plan"


def test_a_plan_too_small_for_a_scenario_is_a_gap_and_no_failure():
    standing, _ = judged("RoomForOne", cases=("glm-miniature/plan", "glm-miniature/*/ragged-*"))
    assert standing.verdict == "passed, with gaps"
    assert "capacity is under 1% of" in standing.gaps[0]
    assert standing.gaps[1] == "1 check skipped: the plan has too few blocks for the scenario"


def test_lost_hits_are_a_warning_and_a_gap():
    standing, _ = judged(
        "NoHitsOnStates", levels=("allocate",), only="glm-ring|pressure|awkward|promoted|generated"
    )
    assert standing.verdict == "passed, with gaps"
    assert "cover 0% of the reference's with states" in standing.gaps[0]
    assert standing.gaps[1:] == ["not seen: hits with states"]


def test_the_reference_s_choices_leave_no_gap():
    standing, _ = judged(
        "OwnIds", levels=("allocate",), only="glm-ring|pressure|awkward|promoted|generated"
    )
    assert (standing.verdict, standing.gaps) == ("passed", [])


def test_an_ability_that_never_shows_is_inconclusive():
    standing, _ = judged("NeverSends", only="glm-miniature.*scheduled|generated.*workloads-1$")
    assert standing.doubts == ["it declares what was never seen: sends"]


def test_known_failures_are_no_passes():
    standing, _ = judged("AlwaysRaises", cases=("glm-miniature/plan",), known={"*": "all"})
    assert (standing.verdict, standing.doubts) == ("inconclusive", ["no check passed"])


@pytest.mark.parametrize(
    ("other", "level"), [("NamedLikeTheReference", "plan"), ("Packer", "index")]
)
def test_one_backend_s_passes_hide_no_other_s_empty_run(other, level):
    first, second, _ = judged("reference", other, cases=(f"glm-miniature/{level}",))
    assert (first.verdict, second.verdict) == ("passed", "inconclusive")


def test_whatever_matches_nothing_is_reported():
    known = {"glm-miniature/forward": "left out by --level", "glm-minature": "misspelt"}
    cases = ("glm-miniature", "qwen-minature")
    standing, _ = judged("Misnamed", levels=("plan", "allocate"), cases=cases, known=known)
    assert standing.doubts == [
        "--case 'qwen-minature' matches no check",
        "it does not have the level allocate",
    ]
    assert standing.gaps == [
        "'vlm' in its policies means nothing to this release; did you mean 'vllm'?",
        "its method allocate is never called; did you mean 'allocator'?",
        "--known lists 'glm-minature', which matches no check",
    ]


def test_a_failure_skips_only_what_runs_on_it():
    names = ("plan/published-block", "index/published-block", "*/mixed-published-block")
    cases = tuple(f"{row}-miniature/{name}" for row in ("glm", "qwen") for name in names)
    _, results = judged("WrongOnTwoRows", cases=cases)
    assert {(r.row, r.level): r.status for r in results if r.status != "passed"} == {
        ("glm-miniature", "plan"): "failed",
        ("qwen-miniature", "index"): "failed",
        ("qwen-miniature", "store"): "skipped",
        ("qwen-miniature", "forward"): "skipped",
    }
    assert len(results) == 10


def test_independent_failures_are_each_shown(run):
    done = run(f"multikv check {HOLLOW}WrongOnTwoRows --case '*-miniature/*/vllm-block'")
    assert done.stdout.count("again: multikv golden check") == 2


def test_exit_first_skips_what_follows_a_failure():
    worker = Worker(Settings((("--backend", "fault:F08"),), ("index",), exit_first=True))
    statuses = [worker.run(check).status for check in worker.checks()]
    after = statuses[statuses.index("failed") + 1 :]
    assert set(after) == {"skipped"}


def test_an_empty_share_of_a_slow_backend_is_no_doubt_and_no_pass():
    backends = ("--backend", "reference"), ("--backend", "optimized:interpreter")
    worker = Worker(Settings(backends, ("plan",), cases=("glm-miniature",)))
    run = Run([worker.run(check) for check in worker.checks()], {}, [], 0.0, worker.scopes())
    assert [(each.backend, each.verdict) for each in standings(run)] == [("reference", "passed")]
