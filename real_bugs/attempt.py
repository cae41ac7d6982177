"""One run of the suite on an engine, by the real `multikv check`."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from multikv_conformance.judges.story import RULES
from multikv_conformance.runner import crash

ROOT = Path(__file__).resolve().parents[1]
_MULTIKV = ("-m", "multikv_cli")
_SIGNS = {**RULES, "crash": crash.RULE, "hang": "did not answer within"}


@dataclass(frozen=True)
class Attempt:
    """`failure` is empty if the run passed. It is `caught` if its saved case fails again."""

    seconds: float
    failure: str = ""
    caught: bool = False

    @property
    def rule(self) -> str:
        """A rule of the audit, a crash, a hang, or else the level whose judge failed."""
        named = [name for name, sign in _SIGNS.items() if sign in self.failure]
        return named[0] if named else self.failure.split(" · ")[1]


def python(
    arguments: Sequence[str], folder: str, env: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    """Runs Python in `folder`, with `env` added to our environment."""
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, "OMP_NUM_THREADS": "1", **env},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )


def first_on_path(*folders: Path) -> dict[str, str]:
    path = [*map(str, folders), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path))}


def command_attempt(options: Sequence[str], env: Mapping[str, str], seed: int) -> Attempt:
    """The command outlives an engine that aborts or hangs."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        check = [
            *_MULTIKV,
            "check",
            "--exit-first",
            *options,
            f"--seed={seed}",
            f"--junit={report}",
        ]
        done = python(check, folder, env)
        if not report.exists():
            raise SystemExit(f"the suite did not run:\n{done.stderr}")
        root = ElementTree.parse(report).getroot()
        seconds = float(root.attrib["time"])
        failures = [failure.text or "" for failure in root.iter("failure")]
        for failure in failures:
            if again := re.search(r"^  again: multikv (.*)", failure, re.MULTILINE):
                replay = python([*_MULTIKV, *shlex.split(again[1])], folder, env)
                if "\nfailed: " in replay.stdout:
                    return Attempt(seconds, failure, caught=True)
    return Attempt(seconds, failures[0] if failures else "")
