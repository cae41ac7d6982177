"""The session that prepares a GPU machine without a network."""

import argparse
import shutil
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

import nox
from gpu.carried import LABEL, WHEELS, label

from sessions.vllm import VLLM

_ON_THE_MACHINE = ("torch", "triton", "numba", "numpy")
_ONLY_DOWNLOADS = "hf_xet"
_KERNEL_IMPORTS = ("einops", "psutil", "pyzmq", "requests")  # of vLLM's Triton kernels
_GLIBCS = range(17, 29)  # up to the one that torch needs


def requirements() -> list[str]:
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))
    lines = [line for group in project["dependency-groups"].values() for line in group]
    return [line for line in lines if not line.startswith(_ON_THE_MACHINE)]


def keep_python_files(wheel: Path, target: Path) -> None:
    with zipfile.ZipFile(wheel) as whole, zipfile.ZipFile(target, "w") as part:
        for member in whole.infolist():
            if member.filename.endswith((".py", ".dist-info/METADATA")):
                part.writestr(member, whole.read(member), zipfile.ZIP_DEFLATED)


@nox.session
def gpu_wheels(session: nox.Session) -> None:
    """Fill gpu-wheels/ for `python -m gpu`, or as `-- --python 3.13 --processor aarch64` ask."""
    parser = argparse.ArgumentParser("nox -s gpu_wheels --")
    parser.add_argument("--python", default="3.12", choices=[f"3.{n}" for n in range(11, 16)])
    parser.add_argument("--processor", default="x86_64", choices=["x86_64", "aarch64"])
    options = parser.parse_args(session.posargs)
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    pip.append(f"--python-version={options.python}")
    for system in "manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBCS):
        pip.append(f"--platform={system}_{options.processor}")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, WHEELS.name)
        session.run(*pip, f"--dest={folder}", *requirements(), *_KERNEL_IMPORTS, silent=True)
        session.run(*pip, f"--dest={scratch}", "--no-deps", f"vllm=={VLLM}", silent=True)
        (whole,) = Path(scratch).glob("vllm-*.whl")
        keep_python_files(whole, folder / f"vllm-{VLLM}.whl")
        for wheel in folder.glob("*.whl"):
            if wheel.name.partition("-")[0] in (*_ON_THE_MACHINE, _ONLY_DOWNLOADS):
                wheel.unlink()
        shutil.rmtree(WHEELS, ignore_errors=True)
        shutil.move(folder, WHEELS)
    made_for = label(options.python, options.processor)
    (WHEELS / LABEL).write_text(made_for, "utf-8")
    size = sum(path.stat().st_size for path in WHEELS.iterdir())
    session.log(f"{WHEELS} holds {size / 2**20:.0f} MiB, for {made_for}.")
