"""A plug-in that prints, raises, stops, crashes or hangs; and a machine that gets in the way."""

import json
import os
import pty
import re
import resource
import select
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from multikv_conformance import machine
from multikv_conformance.golden.shipped import FOLDER
from multikv_conformance.runner.death import death_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PLANS = ["check", "--case", "glm-miniature/plan"]
ALONE, WORKERS, GOLDEN = [*PLANS, "-n", "0"], [*PLANS, "-n", "2"], ["golden", "check", "cases"]
EACH_WAY = pytest.mark.parametrize("way", [ALONE, WORKERS, GOLDEN], ids=["n0", "n2", "golden"])
REPORTS = ["--junit", "r.xml", "--markdown", "r.md", "--html", "r.html"]


@pytest.fixture
def start(tmp_path, save):
    (tmp_path / "scratch").mkdir()
    case = json.loads((FOLDER / "glm-miniature.json").read_text())
    for number, policy in enumerate(["published", "vllm", "optimal"]):
        options = case["options"] | {"policy": policy, "layout": "block"}
        save(
            f"cases/{number}.json", {"multikv": 1, "topology": case["topology"], "options": options}
        )

    def start(words, backend, variables=(), **options):
        name = backend if ":" in backend else f"unruly_backends:{backend}"
        path = os.pathsep.join([str(Path(__file__).parent), *filter(None, sys.path)])
        ours = {"PYTHONPATH": path, "TMPDIR": str(tmp_path / "scratch"), "MULTIKV_TIMEOUT": ""}
        return subprocess.Popen(
            [sys.executable, "-m", "multikv_cli", *words, "--backend", name],
            cwd=tmp_path,
            env=os.environ | ours | dict(variables),
            text=True,
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | options,
        )

    yield start
    assert not any((tmp_path / "scratch").iterdir())


@pytest.fixture
def ended(start):
    def ended(*arguments, typed="", **options):
        with start(*arguments, **options) as command:
            output, errors = command.communicate(typed)
        return command.returncode, output, errors

    return ended


def outcomes(path):
    """For each check, `failure`, `skipped` or `passed`."""
    checks = ElementTree.parse(path).iter("testcase")
    return [check[0].tag if len(check) else "passed" for check in checks]


@EACH_WAY
def test_a_failure_has_the_plug_ins_prints_and_traceback(ended, way):
    status, output, errors = ended(way, "Raises")
    assert (status, errors) == (1, "")
    for words in ("planning vllm", "from a logger", "from C", "after FileNotFoundError"):
        assert words in output
    assert 'raise ValueError("no table") from error' in output
    assert "self.act()" in output
    assert "planning published" not in output
    assert "multikv_conformance" not in output


def test_shrinking_is_not_heard(ended):
    status, output, _ = ended(["check", "--case", "glm-deep/plan/vllm-block"], "Raises")
    assert (status, re.findall(r"call \d+", output)) == (1, ["call 0"])


def test_a_wrong_answer_has_the_end_of_a_flood(ended):
    status, output, _ = ended(["check", "--case", "glm-ring/plan/vllm-block"], "PlansWrongly")
    assert (status, "line 2999 x" in output, "line 2969 x" in output) == (1, True, False)
    assert len(output) < 20_000


@pytest.mark.parametrize(
    ("way", "backend", "words", "line"),
    [
        *((way, "Crashes", "signal 11", "ctypes.string_at(0)") for way in (ALONE, WORKERS, GOLDEN)),
        *((way, "HangsInC", "within 3 s", ".sleep(600)") for way in (WORKERS, GOLDEN)),
        (ALONE, "Spins", "within 3 s", "self.act()"),
        (ALONE, "Aborts", "signal 6", "os.abort()"),
        (ALONE, "Terminates", "signal 15", None),
        (WORKERS, "Leaves", "exited with status 0", "os._exit(0)"),
        (GOLDEN, "Leaves", "exited with status 0", "os._exit(0)"),
    ],
)
def test_a_death_fails_its_check_in_every_report(ended, tmp_path, way, backend, words, line):
    limit = {"MULTIKV_TIMEOUT": "3"} if "within" in words else {}
    status, output, errors = ended([*way, *REPORTS], backend, limit)
    assert (status, errors) == (1, "")
    for report in (output, *((tmp_path / name).read_text() for name in REPORTS[1::2])):
        assert re.search(rf"in the check (vllm-|cases/1).*{words}", report)
        assert line is None or line in report
    found = outcomes(tmp_path / "r.xml")
    assert (found[0], set(found)) == ("passed", {"passed", "failure", "skipped"})
    if backend == "Crashes":
        assert "planning vllm" in output
        assert not Path("/proc", (tmp_path / "started").read_text()).exists()


def test_a_death_is_shown_after_another_failure_and_is_never_known(ended, tmp_path):
    status, output, _ = ended(ALONE, "FailsThenCrashes")
    assert (status, "AssertionError" in output, "signal 11" in output) == (1, True, True)
    (tmp_path / "known").write_text("*")
    assert ended([*ALONE, "--known", "known"], "Crashes")[0] == 1


def test_the_time_limit_is_for_each_call(ended):
    """The check makes 100 calls, and takes 5 s."""
    words = ["check", "--case", "generated/plan/part-0"]
    assert ended(words, "Slow", {"MULTIKV_TIMEOUT": "3"})[0] == 0


@pytest.mark.parametrize("way", [ALONE, GOLDEN, ["plan", "cases/1.json"]])
def test_sys_exit_in_a_method_fails(ended, way):
    status, output, errors = ended(way, "Exits")
    assert (status, "SystemExit: 0" in output + errors) == (1, True)


@pytest.mark.parametrize("way", [ALONE, GOLDEN])
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("sys.exit(0)", "SystemExit: 0"),
        ("class Backend:\n def __init__(self): sys.exit(0)", "SystemExit: 0"),
        ("class Backend:\n plan = levels = property(lambda _: sys.exit(0))", "SystemExit: 0"),
        ("os._exit(0)", "exited with status 0"),
        ("os.abort()", "signal 6"),
    ],
)
def test_a_plug_in_that_ends_as_it_loads_is_bad_input(ended, tmp_path, way, source, words):
    (tmp_path / "mine.py").write_text(f"import os, sys\n{source}\n")
    status, _, errors = ended(way, "mine:Backend")
    assert status == 2
    assert re.fullmatch(rf"multikv: --backend: .*cannot be loaded: .*{words}.*mine.py:\d\n", errors)


@pytest.mark.parametrize(
    "way", [["plan", "cases/1.json"], ["diff", "cases/0.json", "cases/1.json"]]
)
@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("sys.exit(0)", 2),
        ("os._exit(0)", 1),
        ("class Backend(Quiet):\n def close(self): sys.exit(0)", 1),
    ],
)
def test_no_command_succeeds_by_a_plug_ins_exit(ended, tmp_path, way, source, status):
    (tmp_path / "mine.py").write_text(f"import os, sys\nfrom unruly_backends import *\n{source}\n")
    got, _, errors = ended(way, "mine:Backend")
    assert (got, errors.count("\n"), errors[:9]) == (status, 1, "multikv: ")


@EACH_WAY
def test_a_breakpoint_stops_with_no_time_limit(ended, way):
    limits = {"MULTIKV_TIMEOUT": "3", "PAUSE": "4"} if way == ALONE else {}
    status, output, _ = ended(way, "Stops", limits, typed="p answer + 1\nc\n")
    assert (status, "(Pdb) 43" in output) == (0, True)


def test_quitting_the_debugger_ends_the_run(ended):
    status, output, errors = ended(ALONE, "Stops", typed="q\ny\n")
    assert (status, output.count("(Pdb)"), errors) == (130, 1, "multikv: interrupted\n")


def test_the_debugger_has_the_terminal_and_ctrl_c(start):
    ours, theirs = pty.openpty()

    def until(words):
        seen = b""
        while words not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)
        return seen

    own_terminal = {"preexec_fn": lambda: os.login_tty(theirs), "stdout": None, "stderr": None}
    with start(PLANS, "Stops", {"TERM": "xterm"}, stdin=None, **own_terminal) as command:
        before = until(b"(Pdb) ")
        assert before.rindex(b"\x1b[?25h") > before.rindex(b"checking")
        os.write(ours, b"print(answer + 1, flush=True); time.sleep(600)\n")
        assert b"checking" not in until(b"43")
        os.write(ours, b"\x03")
        until(b"KeyboardInterrupt")
        # The supervisor got Ctrl-C too, and must see it while the debugger still has the terminal.
        status = Path(f"/proc/{command.pid}/status")
        while not re.search(r"(?s)State:\sS.*ShdPnd:\s0+\n", status.read_text()):
            time.sleep(0.01)
        os.write(ours, b"c\n")
        until(b"glm-miniature")
    os.close(ours)
    os.close(theirs)
    assert command.returncode == 0


def test_a_reproducer_that_cannot_be_saved_loses_no_report(ended, tmp_path):
    (tmp_path / "failures").touch()
    status, output, _ = ended([*ALONE, *REPORTS, "--seed", "7"], "Raises")
    assert (status, "its reproducer is not saved: failures/" in output) == (1, True)
    assert "--case glm-miniature/plan/vllm-block --seed 7" in output
    assert "failure" in outcomes(tmp_path / "r.xml")


def test_an_unwritable_report_loses_no_other(ended, tmp_path):
    status, output, errors = ended([*GOLDEN, "--junit", "cases", *REPORTS[2:]], "Raises")
    assert (status, errors) == (2, "multikv: cases: cannot be written: Is a directory\n")
    for report in (output, (tmp_path / "r.md").read_text(), (tmp_path / "r.html").read_text()):
        assert "no table" in report


@pytest.mark.parametrize("stdout", ["closed", "broken", "full"])
def test_without_stdout_the_report_goes_to_stderr(ended, tmp_path, stdout):
    def spoil():
        if stdout == "closed":
            os.close(1)
        else:
            os.dup2(os.pipe()[1] if stdout == "broken" else os.open("/dev/full", os.O_WRONLY), 1)

    status, _, errors = ended([*ALONE, *REPORTS], "Raises", preexec_fn=spoil)
    assert (status, "no table" in errors, "stdout: cannot be written" in errors) == (2, True, True)
    assert "failure" in outcomes(tmp_path / "r.xml")


@EACH_WAY
def test_pytests_variables_and_a_users_modules_change_nothing(ended, tmp_path, way):
    for name in ("queue", "signal", "json", "random", "pytest", "execnet", "tempfile", "conftest"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    variables = dict.fromkeys(["PYTEST_PLUGINS", "PYTEST_ADDOPTS", "PYTEST_THEME"], "no_such")
    status, output, errors = ended(way, "Quiet", variables | {"PYTEST_DEBUG": "1"})
    assert (status, "planning" in output, errors) == (0, False, "")


@pytest.mark.parametrize(
    ("way", "backend", "lack"),
    [
        *((way, "Greedy", "is out of memory") for way in (ALONE, WORKERS, GOLDEN)),
        (ALONE, "GreedyOnTheGpu", "is out of memory"),
        (ALONE, "FillsTheDisk", "has no room"),
    ],
)
def test_an_exhausted_machine_is_one_error(ended, way, backend, lack):
    status, output, errors = ended(way, backend)
    assert (status, output) == (2, "")
    assert re.fullmatch(rf"multikv: .*/plan/.*: the machine {lack}.*, in act, .*\n", errors)


@EACH_WAY
@pytest.mark.parametrize("size", [0, 200])
def test_no_room_for_scratch_files_is_one_error(ended, way, size):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    variables = {"PYTHONDONTWRITEBYTECODE": "1"}
    status, output, errors = ended(way, "Quiet", variables, preexec_fn=limit)
    assert (status, output, errors.count("\n")) == (2, "", 1)


def test_a_kill_for_memory_is_the_machines(tmp_path, monkeypatch):
    (tmp_path / "7.stack").write_text("check 'one'\n")
    (tmp_path / "7.printed").touch()
    monkeypatch.setattr(machine, "_memory_kills", lambda: machine._EARLIER_KILLS)
    assert "signal 9" in death_of(tmp_path, 7, -9).how
    monkeypatch.setattr(machine, "_memory_kills", lambda: machine._EARLIER_KILLS + 1)
    with pytest.raises(machine.MachineError, match="out of memory"):
        death_of(tmp_path, 7, -9)
