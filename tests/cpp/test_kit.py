"""The kit's types, its loop and its replay of vectors."""

import json
import os
import re
import subprocess
from dataclasses import fields, replace
from pathlib import Path
from typing import get_args

import pytest
from toolchain import INCLUDE, ROOT, compile_cpp, multikv, run

import multikv_contract as contract
from multikv_conformance.backends.protocol.messages import in_full
from multikv_conformance.trace.lines import RECORD
from multikv_contract import Media, Options, Pipeline, Serving, Submit, Turn, trace
from multikv_contract.formats import from_json
from multikv_models.miniatures import MINIATURES
from multikv_reference import ReferenceBackend

INDEXES = """#include "index.h"
using namespace multikv;
void use(Container<PagedSlot, int>& pages, FlatIndex flat, PagedSlot slot, Location where) {
  pages[slot] = pages[std::get<PagedSlot>(where)] + (flat == FlatIndex(4));
%s
}
"""
WRONG = (
    *("pages[flat]", "pages[0]", "pages[{0}]", "pages[RecurrentSlot(0)]", "pages[PagedSlot(flat)]"),
    *("flat == slot", "where = flat", "pages[slot] = flat"),
)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "probe"
    compile_cpp("-isystem", ROOT / "examples", Path(__file__).with_name("probe.cpp"), "-o", path)
    return path


@pytest.fixture(scope="module")
def vectors(probe):
    """Less the deep miniatures, which are most of the bytes."""
    path = probe.with_name("vectors.jsonl")
    multikv("vectors", path, "--exec", probe)
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(line for line in lines if "-deep/" not in line))
    return path


def ask(probe, *requests):
    lines = [each if isinstance(each, str) else json.dumps(each) for each in requests]
    done = subprocess.run([probe], input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_index_header_stands_alone_and_refuses_each_wrong_index(tmp_path):
    (tmp_path / "index.h").write_bytes((INCLUDE / "multikv/index.h").read_bytes())
    (tmp_path / "use.cpp").write_text(INDEXES % "\n".join(f"(void)({use});" for use in WRONG))
    output = compile_cpp("-fsyntax-only", tmp_path / "use.cpp", status=1)
    refused = re.findall(r"use\.cpp:(\d+):\d+: error", output)
    assert {*refused} == {str(5 + line) for line in range(len(WRONG))}


def struct_fields(header):
    text = (INCLUDE / "multikv" / header).read_text()
    found = re.findall(r"(?s)\nstruct (\w+) \{(?:(?!\n\}).)*?MULTIKV_FIELDS\((.*?)\)", text)
    return {name: set(re.findall(r"\w+", names)) for name, names in found}


def test_the_structs_have_the_fields_of_the_contract():
    def names(*kinds):
        return {field.name for kind in kinds for field in fields(kind)}

    lines = struct_fields("trace.h")
    assert lines.pop("Discard") == lines["Zero"]
    kinds = {name: getattr(trace, name) for name in {*trace.__all__} - {"Record", "Scheduler"}}
    assert lines == {name: names(kind) for name, kind in (kinds | {"Media": Media}).items()}
    given = struct_fields("plan.h") | struct_fields("engine.h")
    assert given.pop("Cache") == names(*get_args(contract.Cache))
    for name in given.keys() - {"Index", "Setup", "Step", "Hello"}:
        assert given[name] == names(getattr(contract, name)) - {"op", "multikv"}, name


def test_each_line_of_a_trace_says_what_was_logged(probe):
    tables = ((None, 3), (4,))
    state = trace.State(1, 4, ((4, 5),), reads_first=True)
    expected = [
        trace.Header(
            pools=(trace.Pool(9, (0,)),),
            groups=(trace.Group("window", 4, 8, 0, 3, restarts=True, reads_ahead=True),),
            reuse=trace.Reuse(4, lru=True, promised=True),
            steps_in_flight=2,
            late_free=True,
        ),
        trace.Request('a "\n\ufffd', (7, 8), "adapter", "salt", (Media("image", 0, 1),), 1),
        trace.Table("a", 1, tables[0], 2),
        trace.Step((trace.Chunk("a", 2, (7, 8), 1, tables, tables, (state,), 2),), ((0, 3),)),
        trace.Done(),
        trace.Rollback("a", 1),
        trace.Copy(1, 2, 3, late=True),
        trace.Zero((7, 8), 1),
        trace.Zero((7, 8), op="discard"),
        trace.Load("a", 0, 4, ((1, 5),), ordered=True),
        trace.Send("a", 4),
        trace.Arrived("a", 0),
        trace.Release("a", for_room=False),
        trace.End("a", "aborted", (7, 8)),
        trace.Free((5,)),
        trace.Reset(),
        trace.Idle(),
    ]
    lines = run(probe, "--lines").splitlines()
    assert [from_json(RECORD, json.loads(line)) for line in lines] == expected


def test_a_request_arrives_whole(probe):
    topology = MINIATURES["gemma-miniature"].topology
    options = Options(policy="published", layout="pools", memory_bytes=2**40, max_len=48)
    ranked = replace(options, dcp_size=2, pipeline=Pipeline(layers=(3, 3), memory_bytes=(1, 2)))
    serving = Serving(settings={"on": True, "count": 3, "share": 0.5, "word": "w"})
    plan = ReferenceBackend().plan(topology, options)
    setup = in_full({"options": ranked, "plan": plan, "serving": serving})
    submit = Submit("a", (1, 2), (3,), 4, "x", "y", "z", (Media("m", 0, 1),), 5, 6, 7, True)
    submit = in_full(submit) | {"turns": [in_full(Turn((8,), (9,)))]}
    first, second = ask(probe, setup | {"op": "echo"}, submit | {"op": "echo_submit"})
    for key, value in setup.items():
        assert json.dumps(first["result"][key], sort_keys=True) == json.dumps(value, sort_keys=True)
    assert second["result"] | {"op": "submit"} == submit


def test_a_malformed_request_is_answered_and_the_loop_goes_on(probe):
    requests = ["{", "", "[]", {"id": 3}, {"id": 4, "op": "plan", "topology": {"caches": 1}}]
    requests += [{"id": 5, "op": "find", "name": "a"}, {"id": 6, "op": "hello", "protocol": 2}]
    answers = [(each["id"], each["error"]["code"]) for each in ask(probe, *requests)]
    assert answers == [*((n, "bad_input") for n in (None, None, 3, 4, 5)), (6, "unsupported")]


def test_a_planner_its_accessors_and_an_allocator_pass_the_suite(probe, tmp_path):
    cases = ["--case=glm-miniature/*/*published-block", "--case=awkward/index/*"]
    env = os.environ | {"ALLOCATOR": "1"}
    output = multikv("check", "--workers=0", "--exec", probe, *cases, cwd=tmp_path, env=env)
    assert re.search(r"glm-miniature +\d+ ok +\d+ ok +\d+ ok", output), output
    assert re.search(r"seen: .* preemptions, .* rejected drafts", output)


@pytest.mark.parametrize(
    ("bug", "failure"),
    [
        ("stride", r"pages\.\S+\.stride: expected \d+, got \d+"),
        ("span", r"groups\[0\]\.span: expected nothing, got 1"),
        ("no-refusal", r'answer: expected "out_of_memory", got "a result"'),
        ("throws", r'got "internal: an assertion"'),
        ("unsupported", r"skipped: not today\nno vector was checked at the level plan\ninconcl"),
        ("empty-group", r"/stage-\d+ · index · counts\n  num_groups: expected"),
        ("no-count", r"num_paged: expected \d+, got nothing"),
        ("resolve", r'resolve\("model.layers.3.self_attn.indexer.k_cache"\)\n  slot: expected 1'),
        ("table", r"block_table_for_group\(1\)\n  table\[0\]\[0\]: expected 2, got 1"),
    ],
)
def test_the_vectors_catch_a_fault(probe, vectors, tmp_path, bug, failure):
    lines = vectors.read_text().splitlines(keepends=True)
    refused = next(line for line in lines if '"error":"out_of_memory"' in line)
    few = [refused, *(line for line in lines if '"name":"glm-miniature/' in line)]
    (tmp_path / "few").write_text("".join(few))
    assert re.search(failure, run(probe, tmp_path / "few", status=1, env={"BUG": bug}))


def test_the_vectors_pass_a_right_engine(probe, vectors):
    assert re.search(r"passed: \d{3} passed, 0 failed, 0 skipped", run(probe, vectors, env={}))


def test_vectors_that_it_does_not_declare_are_skipped_and_are_no_pass(probe, vectors, tmp_path):
    (tmp_path / "few").write_text("".join(vectors.read_text().splitlines(keepends=True)[:2]))
    output = run(probe, tmp_path / "few", status=1, env={"ALLOCATOR": "1"})
    assert "2 skipped: outside the limit no_state" in output
    assert "2 skipped: the engine lacks the layout pools" in output


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("", 1, "inconclusive: 0 passed"),
        ('\n{"multikv": 1, "na', 2, "file:2: is no line of `multikv vectors`"),
        ('{"multikv": 2}', 2, "has a format that this kit lacks"),
        (None, 2, "file: cannot be read"),
    ],
)
def test_a_file_without_vectors_is_no_pass(probe, tmp_path, text, status, words):
    if text is not None:
        (tmp_path / "file").write_text(text)
    assert words in run(probe, tmp_path / "file", status=status)


@pytest.mark.parametrize(
    ("before", "shown"),
    [
        ("set(MULTIKV_JSON_DIR vendor)", "/vendor|"),
        ("add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)", "|nlohmann_json::"),
        ("set(MULTIKV_JSON_DIR absent)", "absent has no nlohmann/json.hpp"),
    ],
)
def test_cmake_takes_the_project_s_own_json(tmp_path, before, shown):
    (tmp_path / "vendor/nlohmann").mkdir(parents=True)
    (tmp_path / "vendor/nlohmann/json.hpp").touch()
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.16)
        project(own NONE)
        {before}
        find_package(multikv REQUIRED PATHS "{INCLUDE.parent}")
        get_target_property(folders multikv::kit INTERFACE_INCLUDE_DIRECTORIES)
        get_target_property(links multikv::kit INTERFACE_LINK_LIBRARIES)
        message("${{folders}}|${{links}}|${{nlohmann_json_DIR}}|")
    """)
    output = run("cmake", "-B", "build", cwd=tmp_path, status=int("absent" in before))
    assert shown in " ".join(output.split())
    assert "absent" in before or "||\n" in output  # no installed package was looked for
