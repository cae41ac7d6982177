"""The environment that all sessions share, and the folders in which engines stand apart."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import nox

VENV = Path(".venv").absolute()
PROGRAMS = "Scripts" if os.name == "nt" else "bin"
PYTHON = str(VENV / PROGRAMS / "python")
TORCH = "torch==2.13.0"
TORCH_CPU_BUILDS = "https://download.pytorch.org/whl/cpu"
APART = Path(".nox").absolute()


def python(session: nox.Session, *arguments: str, imports: Sequence[Path] = ()) -> None:
    """Runs the environment's Python, with the folders of `imports` first on its path."""
    prepare(session)
    env = {"PATH": os.pathsep.join([str(Path(PYTHON).parent), os.environ.get("PATH", "")])}
    if imports:
        folders = [*map(str, imports), os.environ.get("PYTHONPATH", "")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    session.run(PYTHON, *arguments, env=env)


def prepare(session: nox.Session) -> None:
    """Installs whatever pyproject.toml now asks for."""
    stamp = VENV / "installed"
    wanted = hashlib.sha256(Path("pyproject.toml").read_bytes() + bytes(VENV)).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        if not Path(PYTHON).exists():
            session.run(sys.executable, "-m", "venv", str(VENV))
        install_torch(session)
        pip(session, "--editable", ".[dev]")
        stamp.write_text(wanted)


def pip(session: nox.Session, *arguments: str, into: str = PYTHON) -> None:
    session.run(into, "-m", "pip", "install", "--quiet", *arguments, silent=True)


def install_torch(session: nox.Session, into: str = PYTHON) -> None:
    """On Linux the default build brings gigabytes of CUDA, so only a machine with a GPU gets it."""
    if sys.platform != "linux" or has_gpu():
        pip(session, TORCH, into=into)
        return
    for source in ([], ["--index-url", TORCH_CPU_BUILDS]):  # pip's own sources may have the build
        command = [into, "-m", "pip", "install", "--no-deps", f"{TORCH}+cpu", *source]
        if subprocess.run(command, capture_output=not source, check=False).returncode == 0:
            return
    session.error(f"cannot install the CPU build of {TORCH}")


def install_apart(session: nox.Session, name: str, *arguments: str) -> Path:
    """Installs into the folder `name` under `APART`, unless it holds just that already.

    Only the sessions that use such a folder put it on the path.
    """
    prepare(session)
    folder = APART / name
    stamp, wanted = folder / "installed", f"{arguments} {(VENV / 'pyvenv.cfg').read_text()}"
    if not stamp.exists() or stamp.read_text() != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        pip(session, "--target", str(folder), "--no-compile", "--prefer-binary", *arguments)
        stamp.write_text(wanted)
    return folder


def has_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return bool(tool and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout)
