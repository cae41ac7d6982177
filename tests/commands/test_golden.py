import json
import os
import shutil
import signal
import sys
from dataclasses import replace

import pytest

from multikv_conformance.golden.record import recorded
from multikv_conformance.golden.shipped import FOLDER, shipped_cases
from multikv_conformance.golden.update import update
from multikv_contract.formats import to_json

OPTIONS = {"policy": "published", "layout": "block", "memory_bytes": 7680, "max_len": 16}
EVENTS = [
    {"op": "admit", "request": "r", "prompt": [1, 2, 3, 4, 5]},
    {"op": "step", "chunks": [{"request": "r", "tokens": [1, 2, 3, 4, 5]}]},
]


@pytest.fixture
def case(small):
    return {"multikv": 1, "topology": small, "options": OPTIONS}


def test_only_the_named_keys_are_compared_and_lists_whole(multikv, save, case):
    def check(expect):
        return multikv("golden", "check", save("g.json", case | {"expect": expect}))

    assert check({"plan": {"num_blocks": 10, "pages": {"b": {"offset": 256}}}}).exit_code == 0
    assert "offset: expected 0, got 256" in check({"plan": {"pages": {"b": {"offset": 0}}}}).output
    assert check({"plan": {"groups": [{"caches": ["a", "b"]}]}}).exit_code == 1
    assert check({"plan": {"groups": [{"caches": ["b", "a"]}, {"keep": "state"}]}}).exit_code == 1
    assert "expected out_of_memory, got a plan" in check({"error": "out_of_memory"}).output
    moved = check({"plan": {"groups": [{"caches": ["a"]}, {"caches": ["b", "s"]}]}})
    assert "cache b moved from group 1 to 0" in moved.output
    assert (check({"waste_at_most": 1.3}).exit_code, check({"waste_at_most": 1.2}).exit_code) == (
        0,
        1,
    )


def test_update_records_every_level_with_the_same_bytes_each_time(multikv, save, case):
    first, second = (save(name, case | {"events": EVENTS}) for name in ("1.json", "2.json"))
    assert "2 updated" in multikv("golden", "update", first, second).output
    content = first.read_bytes()
    assert "1 unchanged" in multikv("golden", "update", first).output
    assert content == first.read_bytes() == second.read_bytes()
    expect = json.loads(content)["expect"]
    assert list(expect) == ["plan", "index", "allocate", "store"]
    assert expect["allocate"][1]["tables"] == [[[1, 2]], [[3]]]
    assert expect["allocate"][1]["slots"] == [[4, 5, 6, 7, 8], [0, 0, 0, 0, 3]]
    assert multikv("golden", "check", first).exit_code == 0


@pytest.mark.parametrize(
    ("level", "spoil"),
    [
        ("allocate", lambda values: values[2]["free"].__setitem__(0, 0)),
        ("store", lambda values: values[2].__setitem__(0, 0)),
        ("forward", lambda values: values[2][0].__setitem__(0, values[2][0][0] + 3e-4)),
        ("forward", lambda values: values[2].pop()),
        ("forward", lambda values: values[2][0].clear()),
        ("store", lambda values: values[0].append(1)),
    ],
)
def test_a_wrong_golden_value_fails_at_its_level(multikv, save, level, spoil):
    case = to_json(shipped_cases()["glm-miniature"])
    spoil(case["expect"][level])
    case["expect"] = {level: case["expect"][level]}
    result = multikv("golden", "check", save("g.json", case), "--backend", "reference")
    assert result.exit_code == 1
    assert f"· {level} ·" in result.output


def test_update_leaves_another_sources_line_alone_unless_forced(multikv, tmp_path, case):
    theirs = json.dumps(case | {"source": "my engine", "expect": {"plan": {"num_blocks": 11}}})
    path = tmp_path / "g.jsonl"
    path.write_text(f"{theirs}\n\n{json.dumps(case)}\n")
    assert "1 updated, 0 unchanged, 1 kept" in multikv("golden", "update", path).output
    assert path.read_text().startswith(f"{theirs}\n\n")
    assert multikv("golden", "check", path).exit_code == 1
    assert "num_blocks: 11 became 10" in multikv("golden", "update", path, "--force").output
    assert multikv("golden", "check", path).exit_code == 0


def test_update_keeps_values_written_by_hand_unless_forced(multikv, save, case):
    path = save("g.json", case | {"expect": {"plan": {"num_blocks": 11}}})
    before, output = path.read_bytes(), multikv("golden", "update", path).output
    assert "written by hand; --force replaces it" in output
    assert ("0 updated, 0 unchanged, 1 kept" in output, path.read_bytes()) == (True, before)
    assert "num_blocks: 11 became 10" in multikv("golden", "update", path, "--force").output
    assert json.loads(path.read_text())["source"] == "reference"


@pytest.mark.parametrize(
    "limit", ["multikv_contract.json_text.MAX_VALUES", f"{update.__module__}.MAX_TEXT_BYTES"]
)
def test_update_writes_no_file_that_could_not_be_read(multikv, monkeypatch, save, case, limit):
    path = save("g.json", case)
    monkeypatch.setattr(limit, 60)
    result = multikv("golden", "update", path)
    assert (result.exit_code, "g.json: is left alone" in result.output) == (2, True)
    assert json.loads(path.read_text()) == case


def test_one_bad_file_stops_the_update_of_all(multikv, save, case):
    good, newer = save("a.json", case), save("b.json", case | {"multikv": 2})
    result = multikv("golden", "update", good, newer)
    assert result.exit_code == 2
    assert "b.json: multikv: format version 2 is newer" in result.output
    assert json.loads(good.read_text()) == case


def test_a_large_optimal_case_pins_a_bound_that_update_never_moves(multikv, save):
    deep = shipped_cases()["deepseek-deep"]
    deep = replace(deep, options=replace(deep.options, policy="optimal"), expect=None)
    bound = recorded(deep).expect["waste_at_most"]
    assert multikv("golden", "check", save("g.json", to_json(recorded(deep)))).exit_code == 0
    tighter = replace(deep, expect={"waste_at_most": 1.0})
    assert recorded(tighter).expect == {"waste_at_most": 1.0} != {"waste_at_most": bound}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_killed_at_any_line_update_leaves_each_file_old_or_new(tmp_path, save, case):
    def killed_at(line, folder):
        lines = iter(range(line))

        def trace(frame, event, _):
            if frame.f_code.co_name not in ("update", "write_atomically"):
                return None
            if next(lines, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

        if not (child := os.fork()):
            try:
                sys.settrace(trace)
                list(update([folder], force=False))
            finally:
                os._exit(0)
        return os.waitpid(child, 0)[1] != 0

    old = save("old/a.json", case).read_bytes()
    save("old/b.json", case)
    list(update([shutil.copytree(tmp_path / "old", tmp_path / "new")], force=False))
    new, seen = (tmp_path / "new/a.json").read_bytes(), set()
    for line in range(1000):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(line))
        killed = killed_at(line, folder)
        seen.add(tuple(path.read_bytes() for path in sorted(folder.glob("*.json"))))
        if not killed:
            break
    assert seen == {(old, old), (new, old), (new, new)}


def test_the_shipped_files_are_what_update_would_write(multikv, tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "cases")
    assert multikv("golden", "update", folder).output.splitlines()[-1].startswith("0 updated")


def test_update_leaves_out_a_store_too_large_for_the_reference(multikv, save, case):
    options = OPTIONS | {"memory_bytes": 2**30}
    path = save("g.json", case | {"options": options, "events": EVENTS})
    assert multikv("golden", "update", path).exit_code == 0
    assert list(json.loads(path.read_text())["expect"]) == ["plan", "index", "allocate"]
