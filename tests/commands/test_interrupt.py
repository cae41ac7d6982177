"""Ctrl-C, a closed stdout and an output that cannot be written: one line, and nothing left over."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from multikv_conformance.golden.shipped import FOLDER
from multikv_conformance.interrupts import SIGNALS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MULTIKV = [sys.executable, "-m", "multikv_cli"]
SERVE = shlex.join([*MULTIKV, "serve", "--backend", "reference"])
BUSY = """
import subprocess, time
class Busy:
    def plan(self, *_):
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        open("begun", "w").close()
        time.sleep(600)
"""


@pytest.fixture
def start(tmp_path):
    """Starts the command in a process group of its own, with a scratch folder that marks it."""
    (tmp_path / "scratch").mkdir()
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path / "scratch")}
    return lambda *words, stdout=subprocess.PIPE: subprocess.Popen(
        [*MULTIKV, *map(str, words)],
        cwd=tmp_path,
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in SIGNALS],  # as if by hand
    )


def descendants(process):
    found = []
    for task in Path(f"/proc/{process}/task").glob("*"):
        with suppress(OSError):
            found += map(int, (task / "children").read_text().split())
    return [each for child in found for each in (child, *descendants(child))]


def is_running(process):
    with suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def has_loaded(library):
    return lambda process: library in Path(f"/proc/{process}/maps").read_text()


def has_descendants(count):
    return lambda process: len(descendants(process)) >= count


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("words", "moment"),
    [
        (["plan", "/dev/stdin"], has_loaded("pydantic_core")),
        (["serve"], has_loaded("pydantic_core")),
        (["export", "glm-miniature"], has_loaded("libtorch")),
        (["golden", "update", "case.json"], has_loaded("libtorch")),
        (["check", "-n", "2", "--level", "plan", "--backend", "reference"], has_descendants(2)),
        (["check", "-n", "0", "--level", "plan", "--exec", SERVE], has_descendants(3)),
        (["check", "-n", "1", "--level", "plan", "--exec", SERVE], has_descendants(4)),
        (["faults", "-n", "2"], has_descendants(2)),
    ],
    ids=["plan", "serve", "export", "update", "workers", "engine", "worker's engine", "faults"],
)
def test_ctrl_c(tmp_path, start, save, words, moment):
    case = json.loads((FOLDER / "glm-miniature.json").read_text()) | {"expect": None}
    before = save("case.json", case).read_bytes()
    with start(*words) as command:
        wait_until(lambda: moment(command.pid))
        started = descendants(command.pid)
        os.killpg(command.pid, signal.SIGINT)
        assert (command.wait(), command.stderr.read()) == (130, "multikv: interrupted\n")
    wait_until(lambda: not any(map(is_running, started)))
    wait_until(lambda: {path.name for path in tmp_path.rglob("*")} == {"scratch", "case.json"})
    assert (tmp_path / "case.json").read_bytes() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_signal_to_the_command_alone_ends_all_that_it_started(tmp_path, start, number, workers):
    (tmp_path / "busy.py").write_text(BUSY)
    with start("check", "--backend", "busy:Busy", "--level", "plan", "-n", workers) as command:
        wait_until((tmp_path / "begun").exists)
        started = descendants(command.pid)
        command.send_signal(number)
        ending = (-9, "") if number == signal.SIGKILL else (128 + number, "multikv: interrupted\n")
        assert (command.wait(), command.stderr.read()) == ending
    wait_until(lambda: not any(map(is_running, started)))
    wait_until(lambda: not any((tmp_path / "scratch").iterdir()))


def interrupt_this_thread():
    signal.raise_signal(signal.SIGINT)


def interrupt_another_thread():
    """Unlike a signal to the whole process, this one has arrived when the call returns."""
    heed = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGINT])
    with ThreadPoolExecutor(initializer=heed) as pool:
        pool.submit(interrupt_this_thread).result()


@pytest.mark.parametrize("interrupt", [interrupt_this_thread, interrupt_another_thread])
def test_ctrl_c_during_a_write_waits_for_it(tmp_path, monkeypatch, interrupt):
    from multikv_conformance.files import write_atomically

    monkeypatch.setattr(os, "fsync", lambda _: interrupt())
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(tmp_path / "file", "whole")
    signal.signal(signal.SIGINT, handler)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]


@pytest.mark.parametrize("words", [["schema", "case"], ["--help"], ["serve"]])
def test_a_reader_that_has_gone(start, words):
    reading, writing = os.pipe()
    os.close(reading)
    with start(*words, stdout=writing) as command:
        os.close(writing)
        assert command.communicate("{}\n")[1] == ""


@pytest.mark.parametrize("words", [["schema", "case"], ["--help"]])
def test_a_full_disk(start, words):
    with open("/dev/full", "w") as full, start(*words, stdout=full) as command:
        assert command.communicate()[1] == "multikv: No space left on device\n"
    assert command.returncode == 2


@pytest.mark.parametrize(
    ("path", "cause"),
    [(".", "Is a directory"), ("t.json/page", "Not a directory"), ("/dev/full", "No space left")],
)
def test_an_output_that_cannot_be_written(multikv, tmp_path, save, small, path, cause):
    result = multikv("plan", save("t.json", small), "--html", path)
    assert result.exit_code == 2
    assert result.output.startswith(f"multikv: {path}: cannot be written: {cause}")
    assert os.listdir(tmp_path) == ["t.json"]


def test_an_output_may_be_a_pipe(start, save, small):
    with start("plan", save("t.json", small), "--html", "/dev/stdout") as command:
        assert command.communicate()[0].lower().startswith("<!doctype html>")
