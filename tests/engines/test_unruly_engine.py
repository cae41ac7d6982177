"""An engine that misbehaves fails once, with the end of its stderr, and leaves no process."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
from engine_runs import GLM, GOLDEN, MULTIKV, in_own_process, in_process, script

from multikv_conformance.backends.protocol import process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="orphans are adopted only on Linux")
HANGS = ("hang", "no-newline", "deaf")


def survivors(folder):
    started = [int(path.name) for path in folder.glob("[0-9]*")]
    assert started
    return [number for number in started if os.path.exists(f"/proc/{number}")]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("habit", "op", "words"),
    [
        ("exit", "hello", "asked for hello, it exited with status 3"),
        ("hang", "hello", "asked for hello, it did not answer within 4 s"),
        ("junk", "hello", r"wrote 'Loading \x1b[2J...': is not JSON"),
        ("exit", "plan", "asked for plan, it exited with status 3"),
        ("quit", "plan", "exited with status 0"),
        ("die", "plan", "was killed by signal 9"),
        ("no-newline", "plan", "though it wrote the start of a line"),
        ("flood", "plan", "flooded its stdout"),
        ("flood-lines", "plan", "wrote 'y': is not JSON"),
        ("flood-log", "plan", "flooded its stderr"),
        ("binary", "plan", "is not UTF-8"),
        ("nested", "plan", "is nested deeper"),
        ("list", "plan", "not an object with a result or an error"),
        ("wrong-id", "plan", "the wrong id: expected 2, got 77"),
        ("no-id", "plan", "the wrong id: expected 2, got null"),
        ("exit", "end", "at the end of its input, it exited with status 3"),
        ("junk", "end", "which answers nothing"),
        ("hang", "end", "did not exit within 4 s"),
    ],
)
def test_a_bad_habit_is_a_clear_failure(tmp_path, monkeypatch, habit, op, words):
    monkeypatch.setenv("MULTIKV_TIMEOUT", "4" if habit in HANGS else "60")
    monkeypatch.setattr(process, "MAX_LOG_BYTES", 2**22)
    engine = script("unruly_engine.py", habit, op, tmp_path)
    status, output = in_process("golden", "check", GLM, GOLDEN / "glm-ring.json", "--exec", engine)
    assert status == 1
    assert output.count(words) == 1
    assert "my last words" in output
    assert output.count("an early line") < 10
    assert not survivors(tmp_path)


def test_an_engine_that_reads_nothing_cannot_block_a_long_request(tmp_path, monkeypatch):
    monkeypatch.setenv("MULTIKV_TIMEOUT", "4")
    case = json.loads(GLM.read_text())
    case["topology"]["name"] = "x" * 2**21
    (tmp_path / "long.json").write_text(json.dumps(case))
    engine = script("unruly_engine.py", "deaf", "plan", tmp_path)
    status, output = in_process("golden", "check", tmp_path / "long.json", "--exec", engine)
    assert (status, "did not read its input within 4 s" in output) == (1, True)
    assert not survivors(tmp_path)


def test_a_crash_is_shrunk_on_a_new_process(tmp_path):
    (tmp_path / "dies.py").write_text(
        "import os\n"
        "from multikv_reference.allocate import ListAllocator\n"
        "class Dies(ListAllocator):\n"
        "    def resume(self, request): os._exit(3)\n"
        "class Backend:\n"
        "    allocator = Dies\n"
    )
    engine = shlex.join([*MULTIKV, "serve", "--backend", "dies:Backend"])
    case = "one-token/allocate/near-misses-*"
    status, output = in_own_process(tmp_path, "check", "--exec", engine, "--case", case)
    assert (status, "exited with status 3" in output) == (1, True)
    assert (
        len(json.loads((tmp_path / "failures/one-token-allocate.json").read_text())["events"]) == 1
    )


def test_a_hang_fails_one_check_of_the_suite(tmp_path, monkeypatch):
    monkeypatch.setenv("MULTIKV_TIMEOUT", "4")
    engine = script("unruly_engine.py", "hang", "plan", tmp_path)
    status, output = in_own_process(tmp_path, "check", "--exec", engine, "--case", "*-miniature")
    assert (status, "0 passed, 1 failed" in output) == (1, True)
    assert "the engine was stopped after an earlier failure" in output
    assert not survivors(tmp_path)


@pytest.mark.parametrize("op", ["hello", "end"])
def test_a_failure_outside_any_check_is_in_every_report(tmp_path, op):
    reports = ["--junit", "r.xml", "--html", "r.html", "--markdown", "r.md"]
    engine = script("unruly_engine.py", "exit", op, tmp_path)
    status, output = in_own_process(tmp_path, "check", "--exec", engine, *reports)
    assert (status, "0 passed, 1 failed" in output) == (1, True)
    for report in [output, *((tmp_path / name).read_text() for name in reports[1::2])]:
        assert "it exited with status 3" in report
        assert "my last words" in report


def test_a_crash_is_no_known_failure(tmp_path):
    (tmp_path / "known").write_text("*")
    engine = script("unruly_engine.py", "exit", "plan", tmp_path)
    status, output = in_own_process(tmp_path, "check", "--exec", engine, "--known", "known")
    assert (status, "0 passed, 1 failed" in output) == (1, True)


def test_an_engine_that_skips_everything_fails(tmp_path):
    engine = script("unruly_engine.py", "none", "never", tmp_path)
    status, output = in_own_process(tmp_path, "check", "--exec", engine, "--case", "*-miniature")
    assert (status, "not today" in output, "nothing was checked" in output) == (1, True, True)
    assert not survivors(tmp_path)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_nothing_outlives_multikv(tmp_path, monkeypatch, sent, status):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    command = [*MULTIKV, "check", "--exec", script("unruly_engine.py", "hang", "plan", tmp_path)]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    ) as multikv:
        wait_until((tmp_path / "misbehaving").exists)
        multikv.send_signal(sent)
    assert multikv.returncode == status
    wait_until(lambda: not survivors(tmp_path) and not list(tmp_path.glob("scratch/multikv-*")))


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("./no-such-engine --fast", "'./no-such-engine' cannot be started: No such file"),
        (str(GLM), "cannot be started: Permission denied"),
        ("engine 'unclosed", "cannot be split into words: no closing quotation"),
        (" ", "is empty"),
    ],
)
def test_a_command_that_cannot_start_is_bad_input(command, words):
    status, output = in_process("golden", "check", GLM, "--exec", command)
    assert (status, output.startswith("multikv: --exec: "), words in output) == (2, True, True)


@pytest.mark.parametrize("seconds", ["soon", "0", "-1", "nan"])
def test_a_bad_timeout_is_bad_input(monkeypatch, seconds):
    monkeypatch.setenv("MULTIKV_TIMEOUT", seconds)
    status, output = in_process("golden", "check", GLM, "--exec", "true")
    assert (status, "MULTIKV_TIMEOUT: must be a number of seconds" in output) == (2, True)
