"""Running the default checks of `multikv check --backend vllm` on a copy of vLLM, on one core."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from multikv_conformance.judges.story import RULES


@dataclass(frozen=True)
class Attempt:
    """`failure` is empty if the run passed. It `holds` if it failed, and its replay did too."""

    seconds: float
    failure: str = ""
    holds: bool = False

    @property
    def rule(self) -> str:
        if "· plan ·" in self.failure:
            return "plan"
        return next((name for name, rule in RULES.items() if rule in self.failure), "crash")


def attempt(copy: Path, seed: int, *, replay: bool) -> Attempt:
    path = os.pathsep.join([str(copy), os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory() as folder:

        def run(*arguments: str) -> subprocess.CompletedProcess[str]:
            command = [sys.executable, "-m", "multikv_cli", *arguments]
            env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
            return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)

        started = time.perf_counter()
        done = run("check", "--backend", "vllm", f"--seed={seed}", "-n0", "--junit=report.xml")
        seconds = time.perf_counter() - started
        if not Path(folder, "report.xml").exists():
            raise SystemExit(f"the suite did not run:\n{done.stderr}")
        failures = ElementTree.parse(Path(folder, "report.xml")).iter("failure")
        for text in (failure.text or "" for failure in failures):
            failure, _, again = text.partition("\n  again: ")
            if again:
                holds = not replay or run(*shlex.split(again)[1:]).returncode == 1
                return Attempt(seconds, failure.replace(f"{copy}/", ""), holds)
    return Attempt(seconds)
