"""The sessions that install the package as users do."""

import sys
import tempfile
from pathlib import Path

import nox

from sessions.environment import PROGRAMS, install_torch, pip, python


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
