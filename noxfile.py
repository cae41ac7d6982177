"""The project's sessions. They share one environment, .venv, which the first of them fills."""

import argparse
import hashlib
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests", "conformance", "compile"]

VENV = Path(".venv").absolute()
PROGRAMS = "Scripts" if os.name == "nt" else "bin"
PYTHON = str(VENV / PROGRAMS / "python")
TORCH = "torch==2.13.0"
TORCH_CPU_BUILDS = "https://download.pytorch.org/whl/cpu"

# vLLM stands in a folder of its own, which only the sessions that use it put on the path.
VLLM_FOLDER = Path(".nox/vllm").absolute()
VLLM = "0.35.0"
VLLM_IMPORTS = (
    *("aiohttp", "apache-tvm-ffi", "blake3", "cachetools", "cbor2", "cloudpickle", "llguidance"),
    *("msgspec", "pillow", "prometheus_client", "psutil", "py-cpuinfo", "pybase64", "pyzmq"),
    *("einops", "requests", "uvloop"),
)
OLDER_VLLM_IMPORTS = ("fastapi", "openai", "openai-harmony", "partial-json-parser")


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
    """Installs into a folder under `VLLM_FOLDER`, unless it holds just that already."""
    prepare(session)
    folder = VLLM_FOLDER / name
    stamp, wanted = folder / "installed", f"{arguments} {(VENV / 'pyvenv.cfg').read_text()}"
    if not stamp.exists() or stamp.read_text() != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        pip(session, "--target", str(folder), "--no-compile", "--prefer-binary", *arguments)
        stamp.write_text(wanted)
    return folder


def install_vllm(session: nox.Session, which: str = VLLM) -> list[Path]:
    """The folders to import a release or a checkout from.

    vLLM and xgrammar would each bring a torch of their own.
    """
    if re.fullmatch(r"\d+\.\d+\.\d\w*", which):
        name = "release" if which == VLLM else f"release-{which}"
        source = install_apart(session, name, "--no-deps", "--only-binary=vllm", f"vllm=={which}")
    else:
        source = Path(session.invoked_from, which).resolve()
        if not (source / "vllm" / "__init__.py").is_file():
            session.error(f"{source} is no checkout of vLLM: it has no vllm/__init__.py")
    return [
        source,
        install_apart(session, "xgrammar", "--no-deps", "xgrammar"),
        install_apart(session, "imports", *VLLM_IMPORTS),
        *([] if which == VLLM else [install_apart(session, "older", *OLDER_VLLM_IMPORTS)]),
    ]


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
    """Run the project's own tests and doctests, shuffled. `-- ARGUMENTS` go to pytest."""
    seed = os.environ.get("SHUFFLE_SEED") or random.randrange(10**6)
    session.log(f"To repeat this order, set SHUFFLE_SEED={seed}")
    # A file's tests stay together, so that they share its fixtures.
    shuffled = ["--random-order-bucket=module", f"--random-order-seed={seed}"]
    arguments = session.posargs or ["-n", "auto", "--maxprocesses=4"]
    python(session, "-m", "pytest", "-q", *shuffled, *arguments)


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
def vllm(session: nox.Session) -> None:
    """Judge vLLM's release, or `-- VERSION` or `-- CHECKOUT`. The rest goes to `multikv check`."""
    arguments = list(session.posargs)
    which = arguments.pop(0) if arguments and not arguments[0].startswith("-") else VLLM
    imports = install_vllm(session, which)
    check = ["-m", "multikv_cli", "check", "--backend", "vllm", *arguments]
    python(session, *check, imports=imports)

    shared = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    for option in ("--judge", "--seed", "--failures"):
        shared.add_argument(option)
    given = vars(shared.parse_known_args(arguments)[0])
    options = [f"--{name}={value}" for name, value in given.items() if value is not None]
    python(session, "-m", "multikv_conformance.backends.vllm", *options, imports=imports)
    if which == VLLM:  # the adapter's own tests expect the release's behaviour
        python(session, "-m", "pytest", "-q", "tests/vllm", imports=imports)


@nox.session
def vllm_bugs(session: nox.Session) -> None:
    """Put fixed bugs back into a copy of vLLM, or `-- NUMBER...`, and see which are caught."""
    release, *imports = install_vllm(session)
    python(session, "-m", "vllm_bugs", str(release), *session.posargs, imports=imports)


@nox.session
def vllm_long(session: nox.Session) -> None:
    """Run a million steps of generated workloads through vLLM's scheduler."""
    soak = ["multikv_conformance.runner.soak", "--backend", "vllm", "--steps", "1000000"]
    python(session, "-m", *soak, *session.posargs, imports=install_vllm(session))


@nox.session
def bench(session: nox.Session) -> None:
    """Run the benchmarks; vLLM is among them once `nox -s vllm` has installed it."""
    imports = install_vllm(session) if (VLLM_FOLDER / "release" / "installed").exists() else []
    python(session, "-m", "benchmarks", *session.posargs, imports=imports)


@nox.session
def long(session: nox.Session) -> None:
    """Run a million generated events through both allocators."""
    python(session, "-m", "multikv_conformance.runner.soak", *session.posargs)


@nox.session
def faults(session: nox.Session) -> None:
    """Check that the suite catches every listed fault."""
    python(session, "-m", "multikv_cli", "faults", *(session.posargs or ["-n", "2"]))


@nox.session
def pretrained(session: nox.Session) -> None:
    """Generate with a small real model on the optimized store. Needs the model hub."""
    python(session, "tests/cache/pretrained.py")


@nox.session
def fuzz(session: nox.Session) -> None:
    """Fuzz the readers and both ends of the protocol, or `-- READER --seconds N`."""
    python(session, "-m", "fuzz", *session.posargs)


@nox.session
def install(session: nox.Session) -> None:
    """Install the wheel, then the last commit by its git URL, and run `multikv check` on each."""
    with tempfile.TemporaryDirectory() as folder:
        python(session, "-m", "build", "--outdir", folder)  # the wheel is made from the sdist
        for source in (*map(str, Path(folder).glob("*.whl")), f"git+{Path.cwd().as_uri()}"):
            check_installed(session, source)


def check_installed(session: nox.Session, source: str) -> None:
    """In a new environment outside the checkout. The run must leave the package as it was."""
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        programs = Path(folder, "venv", PROGRAMS)
        session.run(sys.executable, "-m", "venv", "venv")
        install_torch(session, into=str(programs / "python"))
        pip(session, source, into=str(programs / "python"))

        def files() -> set[tuple[Path, int]]:
            found = Path("venv").glob("**/site-packages/multikv*/**/*")
            return {(path, path.stat().st_mtime_ns) for path in found}

        before = files()
        session.run(str(programs / "multikv"), "check", *session.posargs, env={"PYTHONPATH": None})
        if not before or files() != before:
            session.error(f"the installed package changed: {sorted(files() ^ before)}")


@nox.session
def mutation(session: nox.Session) -> None:
    """Mutate both backends' host code, or `-- TARGET`, and judge each mutant by the suite."""
    python(session, "-m", "mutation", *session.posargs)
