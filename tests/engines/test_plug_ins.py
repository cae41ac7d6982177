"""Python backends with some of the levels, and the two examples."""

import os
import re
import shutil
import subprocess

import pytest
from engine_runs import GLM, ROOT, in_own_process, in_process

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.runner.explore import Exploration
from multikv_conformance.runner.named import Named
from multikv_conformance.verdict.finding import Mismatch
from multikv_models.miniatures import MINIATURES
from multikv_reference.store import RowStore

PACKER = "examples.python.packer:WidthPacker"
TOPOLOGY = MINIATURES["glm-miniature"].topology


def short(policy):
    return Named(TOPOLOGY, policy, scenario="short", miniature=TOPOLOGY.name)


def kernel_alone(stretch):
    class Store(RowStore):
        def attend(self, queries, readings, scale, sinks=None, value_dim=None):
            return super().attend(queries, readings, scale * stretch, sinks, value_dim)

    class Kernel:
        store = Store

    return Candidate(Completed(Kernel(), "kernel"), ("--backend", "kernel"))


def test_a_kernel_alone_runs_under_a_whole_miniature():
    assert kernel_alone(1).levels == ["store", "forward"]
    short("published").trial(kernel_alone(1)).run("forward")
    with pytest.raises(Mismatch, match="layer 3"):
        short("published").trial(kernel_alone(1.5)).run("forward")


def test_a_packer_alone_runs_under_a_whole_miniature(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    candidate = load_candidate(("--backend", PACKER))
    assert candidate.levels == ["plan", "forward"]
    trial = short("own").trial(candidate)
    trial.run("forward")
    assert tuple(group.caches for group in trial.plan.groups) != TOPOLOGY.groups
    exploration = Exploration(candidate, "exact", seed=0)
    assert exploration.plans("plan", 30).seen["cases"] > 20


def test_a_class_is_found_from_the_working_folder(tmp_path):
    shutil.copy(ROOT / "examples/python/packer.py", tmp_path)
    arguments = "--backend", "packer:WidthPacker", "--case", "*/plan/own-block"
    status, output = in_own_process(tmp_path, "check", *arguments)
    assert (status, "12 passed, 0 failed" in output) == (0, True)


def test_an_entry_point_is_found_by_its_name(tmp_path, monkeypatch):
    (tmp_path / "mine-1.0.dist-info").mkdir()
    (tmp_path / "mine-1.0.dist-info/METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (tmp_path / "mine-1.0.dist-info/entry_points.txt").write_text(
        "[multikv.backends]\nmine = my_index:Backend\n"
    )
    (tmp_path / "my_index.py").write_text(
        "from multikv_reference.index import ScanningIndex\n"
        "class Backend:\n    levels = ('index',)\n    index = ScanningIndex\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert in_process("golden", "check", GLM, "--backend", "mine")[0] == 0
    status, output = in_process("golden", "check", GLM, "--backend", "mien")
    assert (status, "did you mean 'mine'?" in output) == (2, True)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("no_such_module:Backend", "No module named 'no_such_module'"),
        ("json:Backend", "has no attribute 'Backend'"),
        ("json:JSONDecoder", "has none of the methods"),
    ],
)
def test_a_class_that_is_no_backend_is_bad_input(name, words):
    status, output = in_process("golden", "check", GLM, "--backend", name)
    assert (status, words in output) == (2, True)


@pytest.mark.skipif(shutil.which("c++") is None, reason="there is no C++ compiler")
def test_the_cpp_example_passes_plan_and_index_without_torch(tmp_path, monkeypatch):
    warnings = "-Wall", "-Wextra", "-Wconversion", "-Werror"
    source = ROOT / "examples/cpp/engine.cpp"
    subprocess.run(["c++", "-std=c++17", *warnings, "-o", tmp_path / "engine", source], check=True)
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    status, output = in_own_process(tmp_path, "check", "--exec", "./engine")
    assert status == 0, output
    assert re.search(r"^  generated +\d+ ok +\d+ ok ", output, re.MULTILINE)
