"""The mutation driver. `nox -s mutation` runs it whole."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("mutmut")
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


@pytest.mark.parametrize(
    "file", ["optimized/multikv_optimized/sizes.py", "reference/multikv_reference/blocks.py"]
)
def test_every_mutant_is_python_and_differs(file):
    from mutation.mutants import mutants_of

    source, mutants = (ROOT / file).read_text(encoding="utf-8"), mutants_of(file)
    assert len({mutant.id for mutant in mutants}) == len(mutants) > 40
    for mutant in mutants:
        assert mutant.applied(source) != source
        compile(mutant.applied(source), file, "exec")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the driver forks")
def test_a_mutated_reference_is_judged_by_an_unmutated_one(tmp_path):
    command = [sys.executable, "-m", "mutation", "reference", "--file", "*/index.py"]
    command += ["--level", "index", "--sample", "20", "--log", str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len((tmp_path / "reference.jsonl").read_text().splitlines()) >= 19
