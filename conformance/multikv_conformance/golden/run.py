"""`golden check`: a result for each case, from the first level at which it differs."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.bounds import require_bounded
from multikv_conformance.golden.check import golden_files, golden_trial, load_cases
from multikv_conformance.runner.device import guarding_device
from multikv_conformance.runner.journal import Journal
from multikv_conformance.runner.scope import declared_scope
from multikv_conformance.runner.sequences import judge_sequences
from multikv_conformance.runner.trial import Trial, levels_of
from multikv_conformance.verdict.finding import Inapplicable, Notes, mismatch
from multikv_conformance.verdict.results import Result, Run
from multikv_contract import Case, Level, Unsupported
from multikv_contract.sequences import SequenceCase


def check_files(paths: Iterable[Path], candidate: Candidate, journal: Journal) -> Run:
    """Every file is read before any case runs."""
    started, results = time.perf_counter(), []
    files = {path: load_cases(path) for path in golden_files(paths)}
    judged: dict[Level, bool] = {}  # each of its levels that has expected values
    for path, cases in files.items():
        for place, case in cases.items():
            if isinstance(case, SequenceCase):
                result = _check_sequences(place, case, candidate, journal)
                results.append(result.replayed_by(str(path)) if result.finding else result)
                continue
            by_level = _check(place, case, candidate, journal)
            for level, result in ((r.level, r) for r in by_level if r.level in (case.expect or ())):
                if level in candidate.levels and not result.excused:
                    judged[level] = judged.get(level, False) or result.status != "skipped"
            # One result, and one more for each other reason that some of its levels were skipped.
            for result in {result.reason: result for result in by_level}.values():
                result = replace(result, excused=False)  # the user asked for this very case
                results.append(result.replayed_by(str(path)) if result.finding else result)
    doubts = [f"none of its answers was judged at the level {n}" for n in judged if not judged[n]]
    wanted = {n for cases in files.values() for case in cases.values() for n in levels_of(case)}
    scope = replace(declared_scope(candidate, wanted), doubts=tuple(doubts))
    return Run(results, {}, [], time.perf_counter() - started, [scope])


def _check(place: str, case: Case, candidate: Candidate, journal: Journal) -> list[Result]:
    """A result for each level, up to the first that fails. The backend may lack some, not all."""
    trial, row = golden_trial(case, candidate), f"{case.topology.name} ({place})"
    blank, results = Result(candidate.name, candidate.arguments, row, "plan", place), []
    levels = levels_of(case)
    for level in [level for level in levels if level in candidate.levels] or levels[:1]:
        own = replace(blank, level=level)
        results.append(journal.result(own, partial(own.of, partial(_judge, trial, level, place))))
        if results[-1].status == "failed":
            break
    return results


def _check_sequences(
    place: str, case: SequenceCase, candidate: Candidate, journal: Journal
) -> Result:
    row = f"{case.checkpoint} ({place})"
    blank = Result(candidate.name, candidate.arguments, row, "forward", place)
    judge = partial(judge_sequences, case, candidate, Notes())
    return journal.result(blank, partial(blank.of, judge))


def _judge(trial: Trial, level: Level, place: str) -> Notes:
    if level not in ("plan", "index") and level in trial.candidate.levels:
        with trial.judging(level):
            plan = trial.plan
            try:
                require_bounded(trial.case, plan, level)
            except Unsupported as skip:
                raise Inapplicable(*skip.args) from None
            _compare_counts(trial, level)
    with guarding_device(trial.candidate, level, place):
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
