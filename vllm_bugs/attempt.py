"""Running the default checks of `multikv check --backend vllm` on a copy of vLLM, on one core.

As a program it imports that copy once, and forks for each command.
"""

import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from multikv_cli.main import main
from multikv_conformance.backends.vllm.probe import load_vllm
from multikv_conformance.judges.story import RULES
from multikv_contract.formats import from_json, to_json

_ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Attempt:
    """`failure` is empty if the run passed. `replays` says if its saved case fails again."""

    seconds: float
    failure: str = ""
    replays: bool = False

    @property
    def rule(self) -> str:
        if "· plan ·" in self.failure:
            return "plan"
        return next((name for name, rule in RULES.items() if rule in self.failure), "crash")


def attempts(copy: Path, seeds: Sequence[int], *, plan_first: bool) -> list[Attempt]:
    """Each stops at the first level that fails."""
    path = [str(copy), str(_ROOT), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1"}
    levels = "plan,allocate" if plan_first else "allocate,plan"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, levels, *map(str, seeds)]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"the suite did not run:\n{done.stderr}")
        found = Path(folder, "attempts.json").read_text("utf-8")
    found = found.replace(f"{copy}/", "").replace(f"{_ROOT}/", "")
    return [from_json(Attempt, each) for each in json.loads(found)]


def _attempt(levels: list[str], seed: str) -> Attempt:
    started = time.perf_counter()
    for level in levels:
        report = f"{level}-{seed}.xml"
        _run("check", "--backend=vllm", "--level", level, "--seed", seed, "-n0", "--junit", report)
        seconds = time.perf_counter() - started
        texts = [failure.text or "" for failure in ElementTree.parse(report).iter("failure")]
        for text in (text for text in texts if "\n  again: " in text):
            failure, _, again = text.partition("\n  again: ")
            return Attempt(seconds, failure, bool(again) and _run(*shlex.split(again)[1:]) == 1)
    return Attempt(seconds)


def _run(*arguments: str) -> int | None:
    process = multiprocessing.get_context("fork").Process(target=main, args=[arguments])
    process.start()
    process.join()
    return process.exitcode


if __name__ == "__main__":
    load_vllm()
    made = [_attempt(sys.argv[1].split(","), seed) for seed in sys.argv[2:]]
    Path("attempts.json").write_text(json.dumps(to_json(made)), "utf-8")
