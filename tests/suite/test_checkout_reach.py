"""What a run says of the changes in a checkout of a small engine."""

import os
import shutil
import sys

import pytest

CHECK = "multikv check --backend engine:Backend --case glm-miniature/plan"
ENGINE = {
    "engine/__init__.py": """\
from pathlib import Path

from engine import planner


class Backend:
    source = Path(__file__).parent

    def plan(self, topology, options):
        return planner.plan(topology, options)
""",
    "engine/planner.py": """\
from multikv_reference import ReferenceBackend

LIMIT = 1


def plan(topology, options, spare=1):
    if LIMIT < 0:
        raise ValueError(1)
    from engine import late

    late.run()
    return ReferenceBackend().plan(
        topology,
        options,
    )


def unused(size=1):
    return size
""",
    "engine/late.py": "SIZE = 1\ndef run(a=1): return a\ndef idle(b=1): return b\n",
    "engine/never.py": "SIZE = 1\n",
}
KERNELS = """\
import os

os.environ["TRITON_INTERPRET"] = "1"
import torch
import triton
import triton.language as tl


@triton.jit
def twice(x):
    return x * 2


@triton.heuristics({"WIDE": lambda arguments: False})
@triton.jit
def kernel(
    out,
    WIDE: tl.constexpr,
):
    # A comment.
    places = tl.arange(0, 4)
    if WIDE:
        places = places + 1
    tl.store(out + places, twice(places))


@triton.jit
def idle(out):
    tl.store(out, 1)


def run():
    out = torch.zeros(4, dtype=torch.int32)
    kernel[(1,)](out)
    assert out.tolist() == [0, 2, 4, 6]
"""


@pytest.fixture
def repository(repository):
    repository.commit(ENGINE)
    return repository


def gaps(done):
    return [line.removeprefix("  gap: ") for line in done.stdout.splitlines() if "  gap: " in line]


def test_a_change_in_a_file_that_never_ran_is_a_gap_in_every_report(repository, run):
    repository.edit("engine/never.py", "1", "2")
    done = run(f"{CHECK} --strict --junit r.xml --markdown r.md --html r.html")
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1].startswith("passed, with gaps")
    files = [(repository.root / f"r.{end}").read_text() for end in ("xml", "md", "html")]
    for report in (done.stdout, *files):
        assert "engine/never.py: 1 never ran" in report
        assert "(the merge base with main): 1 file; 0 of 1 changed lines ran" in report


@pytest.mark.parametrize("options", ["-n 0", "-n 2", "--shard 2/2"])
def test_it_tells_the_lines_that_ran_from_those_that_did_not(repository, run, options):
    for old in ("LIMIT = 1", "spare=1", "ValueError(1)", "size=1"):
        repository.edit("engine/planner.py", old, old.replace("1", "2"))
    repository.edit("engine/planner.py", "    options,\n", "    options or None,\n")
    repository.write({"engine/late.py": ENGINE["engine/late.py"].replace("1", "2")})
    done = run(f"{CHECK} {options}")
    assert done.returncode == 0
    assert gaps(done) == ["engine/late.py: 3 never ran", "engine/planner.py: 8, 18 never ran"]
    assert "engine/late.py: 1-2 ran\n  engine/planner.py: 3-6, 14 ran\n" in done.stdout
    assert not done.stderr


def test_a_change_that_ran_passes_beside_changed_docs_and_tests(repository, run):
    repository.git("tag", "before")
    repository.edit("engine/planner.py", "LIMIT = 1", "LIMIT = 2")
    repository.commit({"README.md": "Text.\n", "tests/test_planner.py": "assert True\n"})
    done = run(f"{CHECK} --strict --base before")
    assert done.returncode == 0
    assert "(before): 1 file; 1 of 1 changed lines ran" in done.stdout


def test_with_no_change_nothing_is_traced(repository, run):
    repository.commit(
        {"engine/late.py": "import sys\ndef run(): assert 'coverage' not in sys.modules"}
    )
    done = run(f"{CHECK} --strict")
    assert done.returncode == 0
    assert "no change to the engine's code since " in done.stdout


def test_tracing_lasts_from_the_import_of_a_change_until_all_of_it_has_run(repository, run):
    probe = "import sys\ndef note():\n"
    probe += "    print(int(bool(sys.gettrace())), end='', file=open('traced', 'a'))\n"
    probe += "def run():\n    note()\n    import engine.other\n    note()\n"
    repository.commit({"engine/late.py": probe})
    repository.write({"engine/other.py": "x = 1\n", "engine/never.py": "x = 1\n"})
    assert gaps(run(CHECK)) == ["engine/never.py: 1 never ran"]
    traced = (repository.root / "traced").read_text()
    assert traced[0] == traced[-1] == "0"
    assert traced[1] == ("1" if sys.version_info < (3, 12) else "0")


def test_kernels_count_in_tritons_interpreter(repository, run):
    pytest.importorskip("triton")
    repository.edit("engine/__init__.py", "import planner", "import late, planner")
    repository.commit({"engine/late.py": ""})
    repository.write({"engine/late.py": KERNELS})
    done = run(CHECK)
    assert gaps(done) == ["engine/late.py: 23, 27-29 never ran"]
    assert "engine/late.py: 1-22, 24, 32-35 ran" in done.stdout


@pytest.mark.parametrize("workers", [0, 1])
def test_the_lines_that_ran_before_a_crash_are_kept(repository, run, workers):
    crashing = "import os\ncalls = []\ndef run():\n    calls.append(1)\n"
    crashing += "    if len(calls) == 5:\n        os._exit(3)\n"
    repository.write({"engine/late.py": crashing})
    repository.edit("engine/planner.py", "LIMIT = 1", "LIMIT = 2")
    done = run(f"{CHECK} -n {workers}")
    assert done.returncode == 1
    assert "engine/late.py: 1-5 ran\n  engine/planner.py: 3 ran\n" in done.stdout
    assert "what ran in the check that crashed was not measured" in gaps(done)


def test_a_remote_worker_is_said_to_be_unmeasured(repository, run, monkeypatch):
    repository.write({"bin/ssh": '#!/bin/sh\nshift 2\nexec sh -c "$*"\n'})  # it stays here
    (repository.root / "bin/ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(repository.root / "bin"), prepend=os.pathsep)
    repository.edit("engine/never.py", "1", "2")
    done = run(
        f"{CHECK} --remote ssh=host.invalid//python={sys.executable}//chdir={repository.root}"
    )
    assert gaps(done) == [
        "engine/never.py: 1 never ran",
        "what ran on remote workers was not measured",
    ]


def test_a_copy_without_git_has_unknown_changes_and_no_base(repository, run):
    shutil.rmtree(repository.root / ".git")
    [gap] = gaps(run(CHECK))
    assert gap.startswith("its changes are unknown: ")
    for line in (CHECK, "multikv check --backend reference --level index"):
        done = run(f"{line} --base main")
        assert done.returncode == 2
        assert "--base: needs a git checkout of the engine, but " in done.stderr
        assert len(done.stderr.splitlines()) == 1
