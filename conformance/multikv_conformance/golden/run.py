"""`golden check`: a result for each case, from the first level at which it differs."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.golden.check import golden_files, golden_trial, load_cases
from multikv_conformance.judges.trial import levels_of
from multikv_conformance.reports.results import Result, Run
from multikv_contract import Case


def check_files(paths: Iterable[Path], candidate: Candidate) -> Run:
    """Every file is read before any case runs."""
    started, results = time.perf_counter(), []
    files = {path: load_cases(path) for path in golden_files(paths)}
    for path, cases in files.items():
        for place, case in cases.items():
            for result in _check(place, case, candidate):
                results.append(result.replayed_by(str(path)) if result.finding else result)
    return Run(results, {}, [], time.perf_counter() - started)


def _check(place: str, case: Case, candidate: Candidate) -> list[Result]:
    """One result, and one more for each other reason that some of its levels were skipped."""
    trial, row = golden_trial(case, candidate), f"{case.topology.name} ({place})"
    blank = Result(" ".join(candidate.arguments[1:]), candidate.arguments, row, "plan", place)
    results: dict[str, Result] = {}
    for level in levels_of(case):
        result = replace(blank, level=level).of(partial(trial.run, level))
        results[result.reason] = result
        if result.status == "failed":
            break
    return list(results.values())
