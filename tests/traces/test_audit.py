"""`multikv audit`: files as engines log them, and how its cost grows."""

import gc
import io
import json
import re
import subprocess
import sys
import tracemalloc
from doctest import ELLIPSIS, OutputChecker
from pathlib import Path

import jsonschema
import pytest
from benchmarks.traces import busy_trace, long_request
from lines import ALL, STATE, WINDOW, header, line, request, step

from multikv_conformance.runner.auditing import judge_file

ROOT = Path(__file__).parents[2]
WRONG = (ROOT / "examples" / "trace.jsonl").read_text()
RIGHT = WRONG.replace(', "salt": "tenant-2"', "")


def text_of(*lines):
    return "".join(json.dumps(each) + "\n" for each in lines)


@pytest.fixture
def audit(multikv, tmp_path):
    def audit(text, encoding="utf-8"):
        (tmp_path / "t.jsonl").write_bytes(text.encode(encoding))
        return multikv("audit", "t.jsonl")

    return audit


def test_the_manuals_trace_and_what_is_said_of_it(multikv, monkeypatch):
    page = (ROOT / "docs" / "traces.md").read_text()
    (shown,) = re.findall(r"\$ multikv audit examples/trace.jsonl\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(ROOT)
    result = multikv("audit", "examples/trace.jsonl")
    assert (result.exit_code, WRONG in page) == (1, True)
    assert OutputChecker().check_output(shown, result.output, ELLIPSIS), result.output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\n\n"])
def test_it_passes_without_the_wrong_line_however_it_was_saved(audit, encoding, end):
    result = audit(RIGHT.replace("\n", end).rstrip(), encoding)
    assert (result.exit_code, "cut short" in result.output) == (0, False)
    assert "3 steps, 1 hits" in result.output


def test_a_pipe():
    command = [sys.executable, "-m", "multikv_cli", "audit", "-"]
    done = subprocess.run(command, input=RIGHT + WRONG, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.startswith("stdin · allocate · line 16 · step 3")


def test_a_trace_cut_anywhere_is_judged_as_far_as_it_goes(audit):
    first_step = RIGHT.index("\n", RIGHT.index('"step"'))
    for end in range(0, len(RIGHT) - 1, 7):
        result = audit(RIGHT[:end])
        assert result.exit_code == (end < first_step), end
        assert ("no step" if end < first_step else "cut short at line") in result.output, end
    assert "under another identity" in audit(WRONG[: WRONG.index('"end"')]).output


@pytest.mark.parametrize("text", ["", "\n", text_of(header(), line("idle"))])
def test_an_empty_trace_does_not_pass_even_beside_a_whole_one(audit, multikv, tmp_path, text):
    assert audit(text).exit_code == 1
    (tmp_path / "whole.jsonl").write_text(RIGHT)
    assert multikv("audit", "whole.jsonl", "t.jsonl").exit_code == 1


BEGUN = [header(), request("a", 5)]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([request("a", 5)], "a trace begins with its header"),
        ([header() | {"multikv": 2}], "version 2 is newer"),
        ([header(ALL | {"pool": 1})], "groups[0].pool: is 1"),
        ([header(WINDOW | {"span": None})], "groups[0].span"),
        ([*BEGUN, line("stepp")], "did you mean 'step'?"),
        ([*BEGUN, step("a", 0, 5, [1, 2], slot=[])], "chunks[0].slot: is not a field here"),
        ([*BEGUN, step("a", -1, 5)], "chunks[0].start"),
        ([*BEGUN, step("b", 0, 5)], "'b' has no request line"),
        ([*BEGUN, step("a", 0, 5, [1], [2])], "tables: has 2 items for 1 groups"),
        ([*BEGUN, step("a", 0, 5, [1, 2], slots=[[4]])], "slots: needs 5 items"),
        ([*BEGUN, step("a", 0, 2, [1], drafts=2)], "a token that is no draft"),
        ([header(STATE), request("a", 5), step("a", 0, 5, [1])], "states: needs one item"),
        ([*BEGUN, line("table", "a", group=1, blocks=[])], "group: is 1"),
        ([*BEGUN, line("rollback", "a", tokens=1)], "there are 0 drafts"),
        ([*BEGUN, line("load", "a", start=0, end=6)], "only 5 tokens are known"),
        ([*BEGUN, line("arrived", "a")], "has no open transfer"),
        ([*BEGUN, line("copy", source=1, target=2, pool=1)], "pool: is 1"),
        ([*BEGUN, line("free", blocks=[1, 2])], "2 counts for 1 pools"),
        ([*BEGUN, [1]], "must be a JSON object"),
    ],
)
def test_a_malformed_line_gets_one_error(audit, lines, words):
    result = audit(text_of(*lines))
    assert (result.exit_code, result.output.count("\n")) == (2, 1)
    assert result.output.startswith(f"multikv: t.jsonl:{len(lines)}: ")
    assert words in result.output


@pytest.mark.parametrize("broken", ['{"op": \n{"op": "idle"}\n', "INFO ready", '{"op": idle}'])
def test_only_a_last_line_can_be_cut_off(audit, broken):
    result = audit(RIGHT + broken)
    assert (result.exit_code, "t.jsonl:11: is not JSON" in result.output) == (2, True)


def test_names_in_another_encoding_are_refused_and_not_confused(audit):
    result = audit(WRONG.replace("tenant-2", "é"), "latin-1")
    assert (result.exit_code, "t.jsonl:4: is not UTF-8" in result.output) == (2, True)


def test_a_missing_file(multikv):
    result = multikv("audit", "none.jsonl")
    assert (result.exit_code, "none.jsonl: cannot be read" in result.output) == (2, True)


def test_the_schema_is_that_of_a_line(multikv):
    validator = jsonschema.Draft202012Validator(json.loads(multikv("schema", "trace").output))
    for each in WRONG.splitlines():
        validator.validate(json.loads(each))
    assert not validator.is_valid({"op": "end"})
    assert not validator.is_valid({"request": "a"})


def judged(lines):
    return judge_file(io.BufferedReader(io.BytesIO(lines)), "trace")


def test_ten_times_the_steps_take_the_same_memory():
    def peak(steps):
        lines = "".join(busy_trace(steps)).encode()
        gc.collect()  # so that no collection falls due in one run and not in another
        tracemalloc.start()
        try:
            assert judged(lines).seen["steps"] == steps
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)  # builds the validators
    # A table that the whole process shares may grow during one run, but not during both.
    assert any(peak(2000) < 1.5 * min(peak(200), peak(200)) for _ in range(2))


def test_a_step_of_a_long_request_does_no_more_than_one_of_a_short(lines_run):
    def work(prompt, steps):
        lines = "".join(long_request(prompt, steps)).encode()
        return lines_run(lambda: judged(lines))

    work(16, 1)
    short, long = (work(prompt, 64) - work(prompt, 32) for prompt in (512, 8192))
    assert long <= 1.05 * short
