"""The project's sessions. They share one environment, .venv, which the first of them fills."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests", "conformance", "compile"]

VENV = Path(".venv").absolute()
PYTHON = str(VENV / ("Scripts" if os.name == "nt" else "bin") / "python")
TORCH = "torch==2.13.0"
TORCH_CPU_BUILDS = "https://download.pytorch.org/whl/cpu"


def python(session: nox.Session, *arguments: str) -> None:
    """Runs the environment's Python, first installing whatever pyproject.toml now asks for."""
    stamp = VENV / "installed"
    wanted = hashlib.sha256(Path("pyproject.toml").read_bytes() + bytes(VENV)).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        if not Path(PYTHON).exists():
            session.run(sys.executable, "-m", "venv", str(VENV))
        install_torch(session)
        pip(session, "--editable", ".[dev]")
        stamp.write_text(wanted)
    path = os.pathsep.join([str(Path(PYTHON).parent), os.environ.get("PATH", "")])
    session.run(PYTHON, *arguments, env={"PATH": path})


def pip(session: nox.Session, *arguments: str) -> None:
    session.run(PYTHON, "-m", "pip", "install", "--quiet", *arguments, silent=True)


def install_torch(session: nox.Session) -> None:
    """On Linux the default build brings gigabytes of CUDA, so only a machine with a GPU gets it."""
    if sys.platform != "linux" or has_gpu():
        pip(session, TORCH)
        return
    for source in ([], ["--index-url", TORCH_CPU_BUILDS]):  # pip's own sources may have the build
        command = [PYTHON, "-m", "pip", "install", "--no-deps", f"{TORCH}+cpu", *source]
        if subprocess.run(command, capture_output=not source, check=False).returncode == 0:
            return
    session.error(f"cannot install the CPU build of {TORCH}")


def has_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return bool(tool and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout)


@nox.session
def conformance(session: nox.Session) -> None:
    """Run the conformance suite on both backends, or as `-- ARGUMENTS` ask of `multikv check`."""
    chosen = any(argument.startswith(("--backend", "--exec")) for argument in session.posargs)
    both = [] if chosen else ["--backend", "reference", "--backend", "optimized"]
    python(session, "-m", "multikv_cli", "check", *both, *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the project's own tests and doctests."""
    python(session, "-m", "pytest", "-q", *(session.posargs or ["-n", "auto", "--maxprocesses=4"]))


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff, strict mypy and import-linter."""
    python(session, "-m", "ruff", "check")
    python(session, "-m", "ruff", "format", "--check")
    python(session, "-m", "mypy")
    session.run(str(Path(PYTHON).with_name("lint-imports")))


@nox.session(name="compile")
def compile_kernels(session: nox.Session) -> None:
    """Compile the Triton kernels for sm_80, sm_90 and sm_100. Needs no GPU."""
    python(session, "-m", "multikv_optimized.kernels.compile")


@nox.session
def long(session: nox.Session) -> None:
    """Run a million generated events through both allocators."""
    python(session, "-m", "multikv_conformance.cases.soak", *session.posargs)
