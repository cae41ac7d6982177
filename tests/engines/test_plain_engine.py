"""An engine written from the fixed formats passes, and fails by name when one field is wrong."""

import json
from contextlib import closing
from dataclasses import replace

import pytest
from engine_runs import GLM, GOLDEN, in_own_process, in_process, plain_engine

from multikv_conformance.answers import index_answer
from multikv_conformance.backends.candidate import REFERENCE
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.cases.topologies import AWKWARD
from multikv_conformance.runner.explore import Exploration
from multikv_conformance.runner.named import Named
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract.formats import to_json

CASE = Named(AWKWARD).trial().case
OWN_CASE = replace(CASE, options=replace(CASE.options, policy="own"))
PLAN = REFERENCE.plan(CASE.topology, CASE.options)
ANSWERS = {"plan": to_json(PLAN), "index": index_answer(REFERENCE.index(CASE.topology, PLAN))}


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """Judges one engine's answer to a case, after some edits. Gives the finding, if any."""
    file = tmp_path_factory.mktemp("edits") / "edits.json"
    file.write_text("[]")

    def judge(level, *edits, case=CASE):
        file.write_text(json.dumps([[level, ["result", *path], *rest] for path, *rest in edits]))
        try:
            Trial(case, candidate).run(level)
        except Mismatch as failure:
            return failure.finding
        return None

    command = plain_engine(file, policies=["published", "own"])
    with closing(load_candidate(("--exec", command))) as candidate:
        yield judge


def leaves(value, path=()):
    if not isinstance(value, (dict, list)):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(item, (*path, key))


def wrong_values(value):
    if isinstance(value, int):
        return [value + 1, -1, float(value), str(value), value == 1, 2**64, None, [value]]
    other = {"paged": "recurrent", "recurrent": "paged", "all": "ring"}.get(value, "all")
    return [other, "", "\ud800", 0, None, {}]


def subject_of(level, path):
    if path[0] == "entries":
        return ANSWERS["index"]["entries"][path[1]]["name"]
    if len(path) == 1:
        return "pool" if level == "plan" else "counts"
    return path[1] if path[0] == "pages" else f"group {path[1]}"


@pytest.mark.parametrize("level", ANSWERS)
def test_any_one_wrong_field_is_named(edited, level):
    assert edited(level) is None
    for path, value in leaves(ANSWERS[level]):
        field = next(key for key in reversed(path) if isinstance(key, str))
        for edit in [(path,), *((path, wrong) for wrong in wrong_values(value))]:
            finding = edited(level, edit)
            assert finding is not None, edit
            if field in ("name", "caches") and finding.subject in (value, *edit[1:]):
                continue  # the cache that is lost, or the name that stands in its place
            assert finding.subject == subject_of(level, path), edit
            assert finding.difference.startswith(field), edit


@pytest.mark.parametrize(
    ("level", "edit", "subject"),
    [
        ("plan", (["groups", 1, "span"], 4), "group 1"),
        ("plan", (["groups", 1, "num_blocks"], 4), "group 1"),
        ("plan", (["groups", 4],), "layers.5.attn"),
        ("plan", (["groups"], {}), "pool"),
        ("plan", (["pages", "layers.2.ring"],), "layers.2.ring"),
        ("plan", (["pages", "layers.2.ring"], 7), "layers.2.ring"),
        ("plan", (["pages", "stray"], {"offset": 0, "stride": 1, "bytes": 1}), "stray"),
        ("index", (["entries", 6],), "layers.5.attn"),
        ("index", (["entries", 2], []), "layers.1.attn"),
        ("index", (["entries"], []), "layers.0.state"),
    ],
)
def test_a_part_too_many_or_too_few_is_named(edited, level, edit, subject):
    assert edited(level, edit).subject == subject


def test_unknown_keys_are_ignored(edited):
    assert edited("plan", (["note"], 1), (["groups", 0, "note"], [])) is None
    assert edited("index", (["note"], 1), (["entries", 0, "note"], {})) is None


@pytest.mark.parametrize(
    ("invariant", "edit", "subject"),
    [
        (1, (["groups", 0, "caches"], []), "layers.5.attn"),
        (1, (["groups", 0, "caches"], ["layers.5.attn", "layers.2.ring"]), "layers.2.ring"),
        (2, (["groups", 0, "span"], 6), "layers.5.attn"),
        (3, (["pages", "layers.2.chunk", "bytes"], 31), "layers.2.chunk"),
        (3, (["pages", "layers.2.chunk", "offset"], 2**40), "layers.2.chunk"),
        (4, (["pages", "layers.0.state", "offset"], 8), "layers.0.state"),
        (4, (["pages", "layers.2.chunk", "stride"], 0), "layers.2.chunk"),
        (5, (["groups", 0, "blocks_per_request"], 1), "group 0"),
        (5, (["num_blocks"], 3), "pool"),
        (6, (["block_bytes"], 2**20), "pool"),
        (6, (["capacity_tokens"], 2**62), "pool"),
    ],
)
def test_an_own_plan_that_breaks_one_invariant_is_named(edited, invariant, edit, subject):
    finding = edited("plan", edit, case=OWN_CASE)
    assert finding.rule.startswith(f"Invariant {invariant}")
    assert finding.subject == subject


@pytest.mark.parametrize(
    "hello",
    [{}, {"policies": ["own"]}, {"levels": ["index"], "policies": None, "layouts": None}],
    ids=["published", "own", "index-alone"],
)
def test_it_passes_generated_cases(hello):
    with closing(load_candidate(("--exec", plain_engine(**hello)))) as candidate:
        for level in candidate.levels:
            exploration = Exploration(candidate, "exact", seed=1)
            assert exploration.plans(level, 15).seen["cases"] > 3


def test_check_passes_an_own_grouping(tmp_path):
    engine = plain_engine(policies=["own", "a-later-policy"])
    status, output = in_own_process(tmp_path, "check", "--exec", engine, "--case", "glm-*")
    assert status == 0
    assert "8 passed, 0 failed" in output


@pytest.mark.parametrize(("limits", "status"), [([], 1), (["no_num_paged_groups"], 0)])
def test_a_count_may_be_left_out_if_hello_says_so(tmp_path, limits, status):
    edits = tmp_path / "edits.json"
    edits.write_text(json.dumps([["index", ["result", "num_paged_groups"]]]))
    engine = plain_engine(edits, limits=limits)
    assert in_process("golden", "check", GLM, "--exec", engine, "--strict")[0] == status


def test_a_failure_of_check_is_replayed_from_its_golden_file(tmp_path):
    edits = tmp_path / "edits.json"
    edits.write_text(json.dumps([["index", ["result", "entries", 4, "slot"], 4]]))
    engine = plain_engine(edits)
    status, output = in_own_process(tmp_path, "check", "--exec", engine, "--case", "glm-miniature")
    expected = "model.layers.3.self_attn.indexer.k_cache\n  slot: expected 1, got 4\n"
    assert (status, expected in output) == (1, True)
    status, output = in_process("golden", "check", tmp_path / "failures", "--exec", engine)
    assert (status, expected in output) == (1, True)


def test_golden_check_skips_the_levels_that_it_lacks():
    status, output = in_process("golden", "check", GOLDEN, "--exec", plain_engine())
    assert status == 0
    assert "lacks: levels allocate, store, forward" in output


@pytest.mark.parametrize("code", ["bad_input", "pool_full", "\ud800", 7])
def test_an_error_that_is_no_refusal_fails_the_check(tmp_path, code):
    edits = tmp_path / "edits.json"
    edits.write_text(json.dumps([["plan", ["result"]], ["plan", ["error"], {"code": code}]]))
    status, output = in_process("golden", "check", GLM, "--exec", plain_engine(edits))
    assert (status, "1 failed" in output) == (1, True)


@pytest.mark.parametrize(
    ("hello", "words"),
    [
        ({"name": 3}, "name: expected a string"),
        ({"levels": ["plans"]}, "levels: expected some of plan, index"),
        ({"policies": None}, "policies: expected a list"),
        ({"layouts": "block"}, "layouts: expected a list"),
    ],
)
def test_a_wrong_hello_fails_the_check(hello, words):
    status, output = in_process("golden", "check", GLM, "--exec", plain_engine(**hello))
    assert (status, words in output) == (1, True)
