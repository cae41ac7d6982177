"""Running the default checks of `multikv check --backend vllm` on a copy of vLLM, on one core.

As a program it imports that copy once, and forks for each seed.
"""

import json
import multiprocessing
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from click.testing import CliRunner

from multikv_cli.main import main
from multikv_conformance.backends.vllm.probe import load_vllm
from multikv_conformance.reports import text
from multikv_conformance.suite.reproducers import with_reproducers
from multikv_conformance.suite.selection import matches
from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.worker import Worker
from multikv_contract.formats import from_json, to_json
from real_bugs.attempt import ROOT, Attempt, first_on_path, python
from real_bugs.listing import Bug


def forked_attempts(copy: Path, seeds: Sequence[int], bug: Bug | None) -> list[Attempt]:
    """One for each seed."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-m", __name__, _nearest_checks(bug) if bug else "*", *map(str, seeds)]
        done = python(arguments, folder, first_on_path(copy, ROOT))
        if done.returncode:
            raise SystemExit(f"the suite did not run:\n{done.stderr}")
        found = Path(folder, "attempts.jsonl").read_text("utf-8")
    found = found.replace(f"{copy}/", "").replace(f"{ROOT}/", "")
    return [from_json(Attempt, json.loads(line)) for line in found.splitlines()]


def _nearest_checks(bug: Bug) -> str:
    """A glob. They run first, to save time."""
    by_area = {"kernel": "*/store", "worker": "*/allocate/worker-*"}
    return "*/plan" if "planning" in bug.file else by_area.get(bug.area, "*/allocate")


def _attempt(first: str, seed: int) -> None:
    """It ends at the first failure, where the command would go on to the other rows."""
    started, settings = time.process_time(), Settings((("--backend", "vllm"),), seed=seed)
    worker, made = Worker(settings), None
    for check in sorted(worker.checks(), key=lambda check: not matches(check.case, first)):
        if (result := worker.run(check)).status == "failed":
            seconds = time.process_time() - started
            [shown] = with_reproducers([result], settings, Path("failures"))
            replay = CliRunner().invoke(main, shlex.split(shown.again)[1:])
            made = Attempt(seconds, text.failure(result), "\nfailed: " in replay.output)
            break
    with Path("attempts.jsonl").open("a", encoding="utf-8") as file:
        print(json.dumps(to_json(made or Attempt(time.process_time() - started))), file=file)


if __name__ == "__main__":
    load_vllm()
    for each in map(int, sys.argv[2:]):
        arguments = sys.argv[1], each
        process = multiprocessing.get_context("fork").Process(target=_attempt, args=arguments)
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(1)
