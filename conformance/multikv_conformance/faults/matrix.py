"""The fault matrix: the default suite, run on each fault until its first failure."""

import time
from dataclasses import dataclass, replace

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.cases.shrink import is_small
from multikv_conformance.faults.listing import Fault
from multikv_conformance.files import case_text
from multikv_conformance.golden.check import golden_trial
from multikv_conformance.runner.trial import levels_of
from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.worker import Worker, is_generated
from multikv_conformance.verdict.finding import Mismatch
from multikv_conformance.verdict.ratios import warnings_of
from multikv_conformance.verdict.results import Result
from multikv_contract import Case, Unsupported
from multikv_contract.formats import from_json
from multikv_contract.json_text import parse_json


@dataclass(frozen=True)
class Catch:
    """`result` is the first failure, or else the first warning. `trouble` is empty if all holds."""

    fault: Fault
    result: Result | None
    seconds: float
    trouble: str = ""


def catch(fault: Fault, arguments: tuple[str, str], seed: int = 0) -> Catch:
    """`arguments` select the faulty backend, as they would for `multikv check`.

    The generated cases come last, so that the first case shows whether a fault needs them.
    """
    started, worker = time.perf_counter(), Worker(Settings((arguments,), seed=seed))
    warned = None
    try:
        for check in sorted(worker.checks(), key=is_generated):
            result = worker.run(check)
            if result.status == "failed":
                found = Catch(fault, result, time.perf_counter() - started)
                return replace(found, trouble=_trouble(fault, result, check.candidate))
            if warned is None and warnings_of(result.notes):
                warned = result
    finally:
        worker.close()
    trouble = "" if fault.valid and warned else "gave no warning" if fault.valid else "was missed"
    return Catch(fault, warned, time.perf_counter() - started, trouble)


def _trouble(fault: Fault, failed: Result, candidate: Candidate) -> str:
    if fault.valid:
        return "is valid, and failed"
    if not isinstance(failed.reproducer, Case) or not _replays(
        failed.reproducer, failed, candidate
    ):
        return "has no reproducer that replays"
    return "" if is_small(failed.reproducer) else "has a reproducer that is not small"


def _replays(case: Case, failed: Result, candidate: Candidate) -> bool:
    """Whether `golden check` of the saved file gives the same finding."""
    saved = from_json(Case, parse_json(case_text(case)))
    for level in levels_of(saved):
        try:
            golden_trial(saved, candidate).run(level)
        except Unsupported:
            continue
        except Mismatch as failure:
            return failure.finding == failed.finding
    return False
