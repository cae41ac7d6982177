"""The tool that puts bugs back, on a toy engine."""

import hashlib
import os
import re
from dataclasses import replace

import pytest
from click.testing import CliRunner
from real_bugs import __main__ as command
from real_bugs.attempt import ROOT, Attempt, command_attempt, first_on_path
from real_bugs.copies import lasting_copy, linked_copy
from real_bugs.engines import ENGINES
from real_bugs.listing import Bug, read_bugs

from multikv_conformance.backends.llama_cpp.build import CACHE_VARIABLE

PACKER = (ROOT / "examples" / "python" / "packer.py").read_text("utf-8")
OPTIONS = ["--backend=toy:WidthPacker", "--level=plan", "--case=glm-miniature/*", "--workers=0"]


def bug_of(old, new, number=1):
    start, sha256 = PACKER.index(old), hashlib.sha256(PACKER.encode()).hexdigest()
    edits = ((start, start + len(old), new),)
    return Bug(number, "url", "plan", "a | b", "any", "any", "toy.py", sha256, edits)


BUG = bug_of("stride=width", "stride=width // 2")


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    folder = tmp_path / "release"
    folder.mkdir()
    (folder / "toy.py").write_text(PACKER, "utf-8")
    (folder / "other.py").touch()
    return folder


@pytest.mark.parametrize(
    ("bug", "rule"),
    [(None, None), (BUG, "plan"), (bug_of("=used", "=__import__('os').abort()"), "crash")],
)
def test_the_real_command_catches_a_wrong_answer_and_an_abort(release, bug, rule):
    with linked_copy(release, bug) as copy:
        attempt = command_attempt(OPTIONS, first_on_path(copy), 0)
    assert (attempt.rule if attempt.caught else attempt.failure or None) == rule
    assert (release / "toy.py").read_text("utf-8") == PACKER


def test_a_lasting_copy_renews_only_what_differs(release):
    with lasting_copy(release, BUG) as copy:
        assert "stride=width // 2" in (copy / "toy.py").read_text("utf-8")
        for folder in (copy, release):
            for path in folder.iterdir():
                os.utime(path, (1, 1))
    assert (copy / "toy.py").read_text("utf-8") == PACKER
    assert [path.name for path in copy.iterdir() if path.stat().st_mtime > 1] == ["toy.py"]
    for name in ("toy.py", "stale.py"):  # as a killed run, or an older release, leaves them
        (copy / name).write_text("left")
    with lasting_copy(release, None) as again:
        assert again == copy
        assert {p.name: p.read_text("utf-8") for p in copy.iterdir()} == {
            "toy.py": PACKER,
            "other.py": "",
        }
        assert (copy / "other.py").stat().st_mtime == 1


@pytest.fixture
def run(release, tmp_path, monkeypatch):
    def run(answers, *arguments):
        engine = replace(ENGINES["sglang"], attempts=lambda copy, seeds, bug: [answers[bug]])
        monkeypatch.setitem(ENGINES, "sglang", engine)
        monkeypatch.setattr("real_bugs.engines.ROOT", tmp_path)
        monkeypatch.setattr(command, "read_bugs", lambda _: {b.number: b for b in answers if b})
        return CliRunner().invoke(command.main, ["sglang", str(release), *arguments])

    return run


def test_a_failure_that_does_not_replay_is_a_miss(run, tmp_path):
    caught, lost = replace(BUG, first_try=True), replace(BUG, number=2, first_try=False)
    failure = "toy · plan · cache"
    answers = {None: Attempt(1), caught: Attempt(1, failure, True), lost: Attempt(1, failure)}
    done = run(answers, "--write")
    assert (done.exit_code, str(done.exception)) == (1, "missed, or did not replay: 2")
    page = (tmp_path / "docs" / "sglang-bugs.md").read_text("utf-8")
    assert "**1 of 2 are caught with every seed.** 2 were chosen" in page
    assert "**1 of those were caught" in page
    assert page.splitlines()[-2:] == [
        r"| [1](url) | a \| b | 1 of 1 | plan | caught |",
        r"| [2](url) | a \| b | 0 of 1 | - | missed |",
    ]


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ({None: Attempt(1, "wrong"), BUG: Attempt(1)}, "fails with no bug put back"),
        ({None: Attempt(1)}, "lists no bug"),
        ({replace(BUG, sha256="0"): Attempt(1)}, "is not the file that the edits of 1 fit"),
        ({replace(BUG, file="gone.py"): Attempt(1)}, "is not the file that the edits of 1 fit"),
    ],
)
def test_a_run_that_shows_nothing_writes_no_page(run, tmp_path, answers, words):
    done = run(answers, "--write")
    assert done.exit_code != 0
    assert words in done.output
    assert not (tmp_path / "docs").exists()


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_a_page_has_the_bugs_and_first_tries_of_its_list(engine):
    page = engine.page.read_text("utf-8") if engine.page.exists() else ""
    rows = re.findall(r"^\| \[(\d+)\].* \| (\w*) \|$", page, re.MULTILINE)
    words = {None: "", True: "caught", False: "missed"}
    assert rows == [(str(n), words[bug.first_try]) for n, bug in read_bugs(engine.name).items()]
