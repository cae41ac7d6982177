"""The project's sessions. They share one environment, .venv, which the first of them fills."""

import os
import random
import sys
from importlib import import_module
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from sessions.environment import PYTHON, python

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests", "conformance", "compile"]

for path in sorted(Path(__file__).with_name("sessions").glob("[a-z]*.py")):
    import_module(f"sessions.{path.stem}")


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
def mutation(session: nox.Session) -> None:
    """Mutate both backends' host code, or `-- TARGET`, and judge each mutant by the suite."""
    python(session, "-m", "mutation", *session.posargs)
