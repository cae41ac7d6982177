"""The wheel, as it is made from the sdist. `nox -s install` also installs it."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import Distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
WITHOUT_KERNELS = """
import sys
sys.modules |= {"numba": None, "triton": None}
from multikv_cli.main import main
import multikv_cli
assert multikv_cli.__file__.startswith(sys.path[1])
main()
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "wheel")
    return folder / "wheel"


def files_under(folder):
    found = (path for path in folder.rglob("*.*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in found}


def test_the_wheel_holds_each_package_whole_and_typed(unpacked):
    sources = {path.name: path for path in ROOT.glob("*/multikv_*")}
    assert {p.name for p in unpacked.iterdir() if p.suffix != ".dist-info"} == set(sources)
    for name, source in sources.items():
        assert files_under(unpacked / name) == files_under(source) | {Path("py.typed")}


@pytest.mark.parametrize(
    ("platform", "machine", "absent"),
    [
        ("linux", "x86_64", set()),
        ("darwin", "arm64", {"triton"}),
        ("win32", "AMD64", {"triton"}),
        ("linux", "riscv64", {"triton", "numba"}),
    ],
)
def test_kernels_are_required_only_where_they_install(unpacked, platform, machine, absent):
    (metadata,) = unpacked.glob("*.dist-info")
    where = {"sys_platform": platform, "platform_machine": machine, "extra": ""}
    required = map(Requirement, Distribution.at(metadata).requires)
    names = {each.name for each in required if not each.marker or each.marker.evaluate(where)}
    assert {"triton", "numba"} - names == absent


def test_without_triton_and_numba_it_plans_and_reports_the_store_as_skipped(unpacked, tmp_path):
    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-c", WITHOUT_KERNELS, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(unpacked)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return " ".join(done.stdout.split())

    assert "capacity" in run("plan", ROOT / "examples" / "hybrid.json").lower()
    report = run("check", "--case", "glm-miniature/plan", "--case", "awkward/*/short-*")
    assert "lacks: levels store, forward" in report
    assert "skipped optimized:numba: numba is not installed" in report
