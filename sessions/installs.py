"""The sessions that install the package as users do."""

import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nox

from sessions.environment import PROGRAMS, TORCH, install_torch, pip, python

LIGHT = ("--config-settings", "install=light")
LIGHT_BYTES = 150 * 10**6
_APART = {"PYTHONPATH": None}


@nox.session
def install(session: nox.Session) -> None:
    """Install the wheel, then the last commit by its git URL, and run `multikv check` on each."""
    with tempfile.TemporaryDirectory() as folder:
        python(session, "-m", "build", "--outdir", folder)  # the wheel is made from the sdist
        check_installed(session, str(*Path(folder).glob("*.whl")))
    check_installed(session, f"git+{Path.cwd().as_uri()}", over_light=True)


def check_installed(session: nox.Session, source: str, *, over_light: bool = False) -> None:
    """The run must leave the package as it was."""
    with new_environment(session) as (own_python, multikv):
        if over_light:
            pip(session, "--no-cache-dir", source, *LIGHT, into=own_python)
        install_torch(session, into=own_python)
        pip(session, source, into=own_python)
        session.run(own_python, "-c", "import transformers", env=_APART)

        def files() -> set[tuple[Path, int]]:
            found = Path("venv").glob("**/site-packages/multikv*/**/*")
            return {(path, path.stat().st_mtime_ns) for path in found}

        before = files()
        session.run(multikv, "check", *session.posargs, env=_APART)
        if not before or files() != before:
            session.error(f"the installed package changed: {sorted(files() ^ before)}")


@nox.session
def light(session: nox.Session) -> None:
    """Install without torch, measure it, and run every command. `-- ARGUMENTS` go to `check`."""
    clone = Path.cwd()
    with new_environment(session) as (own_python, multikv):
        empty = _bytes_under(Path("venv"))
        pip(session, str(clone), *LIGHT, into=own_python)
        added = _bytes_under(Path("venv")) - empty
        session.log(f"The light install adds {added / 1e6:.0f} MB to pip's {empty / 1e6:.0f} MB.")
        if added >= LIGHT_BYTES:
            session.error(f"the limit is {LIGHT_BYTES / 1e6:.0f} MB")
        levels = [f"--level={level}" for level in ("plan", "index", "allocate")]
        both = ["--backend=reference", "--backend=optimized"]
        session.run(multikv, "check", *both, *levels, *session.posargs, env=_APART)
        with session.chdir(clone):
            session.env["LIGHT_MULTIKV"] = multikv
            python(session, "-m", "pytest", "-q", "tests/install/test_without_torch.py")


@nox.session
def oldest(session: nox.Session) -> None:
    """Run the suite with every requirement at its floor. `-- ARGUMENTS` go to `multikv check`."""
    clone = Path.cwd()
    groups = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["dependency-groups"]
    floors = [line.replace(">=", "==") for lines in groups.values() for line in lines]
    (torch,) = (pin for pin in floors if pin.startswith("torch=="))
    floors.remove(torch)
    with new_environment(session) as (own_python, multikv):
        cpu_build = f"{torch}+cpu" if sys.platform == "linux" else torch
        attempt = [own_python, "-m", "pip", "install", "--no-deps", cpu_build]
        is_oldest = subprocess.run(attempt, capture_output=True, check=False).returncode == 0
        if not is_oldest:
            install_torch(session, into=own_python)
        pip(session, str(clone), *floors, torch if is_oldest else TORCH, into=own_python)
        session.log(f"Installed {', '.join(re.split('[,;]', pin)[0] for pin in floors)}.")

        check = [multikv, "check", "--backend=reference", "--backend=optimized", *session.posargs]
        session.run(*check, "--markdown=report.md", env=_APART)
        report = Path("report.md").read_text("utf-8").replace("\\", "")
        for family, version in sorted(
            {*re.findall(r"([a-z]+)\w* needs transformers (\S+)", report)}
        ):
            session.log(f"Closing the gap of {family} with the version that it names.")
            pip(session, f"transformers=={version}", into=own_python)
            rest = ["--backend=optimized:numba", "--level=forward", f"--case={family}-miniature"]
            session.run(multikv, "check", *rest, "--strict", env=_APART)
    if not is_oldest:
        session.warn(f"{torch} was NOT tried: pip's sources have no CPU build of it. {TORCH} ran.")


@contextmanager
def new_environment(session: nox.Session) -> Iterator[tuple[str, str]]:
    """Enters a folder outside the checkout that holds `venv`. Gives its Python and its command."""
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run(sys.executable, "-m", "venv", "venv")
        programs = Path(folder, "venv", PROGRAMS)
        yield str(programs / "python"), str(programs / "multikv")


def _bytes_under(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*"))
