"""`golden check`: a result for each case, from the first level at which it differs."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.bounds import require_bounded
from multikv_conformance.golden.check import golden_files, golden_trial, load_cases
from multikv_conformance.runner.journal import Journal
from multikv_conformance.runner.trial import Trial, levels_of
from multikv_conformance.verdict.finding import Notes, mismatch
from multikv_conformance.verdict.results import Result, Run
from multikv_contract import Case, Level


def check_files(paths: Iterable[Path], candidate: Candidate, journal: Journal) -> Run:
    """Every file is read before any case runs."""
    started, results = time.perf_counter(), []
    files = {path: load_cases(path) for path in golden_files(paths)}
    for path, cases in files.items():
        for place, case in cases.items():
            for result in _check(place, case, candidate, journal):
                results.append(result.replayed_by(str(path)) if result.finding else result)
    return Run(results, {}, [], time.perf_counter() - started)


def _check(place: str, case: Case, candidate: Candidate, journal: Journal) -> list[Result]:
    """One result, and one more for each other reason that some of its levels were skipped."""
    trial, row = golden_trial(case, candidate), f"{case.topology.name} ({place})"
    blank = Result(" ".join(candidate.arguments[1:]), candidate.arguments, row, "plan", place)
    results: dict[str, Result] = {}
    for level in levels_of(case):
        result = replace(blank, level=level)
        result = journal.result(result, partial(result.of, partial(_judge, trial, level)))
        results[result.reason] = result
        if result.status == "failed":
            break
    return list(results.values())


def _judge(trial: Trial, level: Level) -> Notes:
    if level not in ("plan", "index") and level in trial.candidate.levels:
        with trial.judging(level):
            require_bounded(trial.case, trial.plan, level)
            _compare_counts(trial, level)
    return trial.run(level)


def _compare_counts(trial: Trial, level: Level) -> None:
    """Values that fit no step would be compared with nothing, so they are a difference."""
    case, expect = trial.case, trial.case.expect or {}
    if level not in ("store", "forward") or level not in expect:
        return
    from multikv_conformance.runner.replay import stepped_sequences

    for number, chunks in enumerate(stepped_sequences(case, trial.plan)):
        if level == "store":
            recorded, given = len(expect["store"][number]), len(case.topology.caches) * bool(chunks)
        else:
            recorded, given = sum(map(bool, expect["forward"][number])), len(chunks)
        if recorded != given:
            rule = "A step has a checksum for each cache, and logits for each chunk."
            raise mismatch(level, f"event {number}", "values", recorded, given, rule)
