"""`--remote`, with a worker on loopback that has a copy of multikv and folders of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("thread")
listener = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print(listener.getsockname()[1], flush=True)
socketserver.exec_from_one_connection(listener)
"""
BACKEND = """
from pathlib import Path
from multikv_reference import ReferenceBackend

class Mine:
    allocator = ReferenceBackend().allocator

    def index(self, topology, plan):
        Path(__file__).with_name("ran").touch()
        index = ReferenceBackend().index(topology, plan)
        index.num_groups += 1
        return index
"""
CHECK = "multikv check --backend mine:Mine --case glm-miniature/index"


@pytest.fixture
def there(tmp_path):
    folder = tmp_path / "there"
    for package in ROOT.glob("*/multikv_*"):
        shutil.copytree(package, folder / "site" / package.name)
    for each in tmp_path, folder / "site":
        (each / "mine.py").write_text(BACKEND)
    return folder


@pytest.fixture
def remote(there):
    variables = {"PYTHONPATH": str(there / "site"), "TMPDIR": str(there), "PYTEST_ADDOPTS": "--co"}
    command = [sys.executable, "-c", SERVER]
    with subprocess.Popen(
        command, cwd=there, env=os.environ | variables, stdout=subprocess.PIPE, text=True
    ) as server:
        yield f"socket=127.0.0.1:{int(server.stdout.readline())}"
        server.kill()


def test_it_gives_the_report_the_reproducer_and_the_traces_of_a_local_run(
    run, remote, there, tmp_path
):
    def outcome(line):
        done = run(f"{CHECK} --case glm-miniature/allocate/short-* --traces failures {line}")
        files = {path.name: path.read_text() for path in (tmp_path / "failures").iterdir()}
        shutil.rmtree(tmp_path / "failures")
        return done.returncode, done.stdout.rpartition(" in ")[0], files

    status, report, files = outcome("-n 0")
    assert (status, sorted(Path(name).suffix for name in files)) == (1, [".json", ".jsonl"])
    assert outcome(f"--remote {remote}") == (status, report, files)
    assert (there / "site/ran").exists()
    assert not list(there.rglob("_pytest"))


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("mine.py", f"{BACKEND}    layouts = ['block']", "checks, which are not the"),
        ("mine.py", "", "cannot list the checks: --backend: 'mine:Mine' cannot be loaded"),
        ("xdist.py", "import absent", "cannot run the suite: No module named 'absent'"),
        ("multikv-9.dist-info/METADATA", "Name: multikv\nVersion: 9", "has multikv 9, and this"),
    ],
    ids=["checks", "backend", "package", "version"],
)
def test_an_environment_that_differs_is_named(run, remote, there, file, text, cause):
    (there / "site" / file).parent.mkdir(exist_ok=True)
    (there / "site" / file).write_text(text)
    done = run(f"{CHECK} --remote {remote}")
    assert (done.returncode, done.stdout) == (2, "")
    [line] = done.stderr.splitlines()
    assert line.startswith(f"multikv: --remote: {remote} ")
    assert cause in line


def test_a_worker_that_cannot_be_reached_is_named(run):
    done = run("multikv check --backend reference --case awkward/plan --remote nonsense")
    assert done.returncode == 2
    assert done.stderr.startswith("multikv: --remote: nonsense cannot be reached: ValueError")
