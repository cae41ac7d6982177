"""What `multikv check` leaves out for vLLM: many more generated cases, and the reproducers."""

import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.backends.vllm import Strict, VllmBackend
from multikv_conformance.backends.vllm.known import KINDS, REPRODUCERS, KnownFailure
from multikv_conformance.cases.explore import Exploration
from multikv_conformance.cases.shrink import shrink
from multikv_conformance.golden.check import golden_trial, load_cases
from multikv_conformance.golden.files import case_text, write_atomically
from multikv_conformance.judges.finding import Mismatch
from multikv_conformance.judges.trial import Judge, Trial, levels_of
from multikv_conformance.reports.results import Result, Run
from multikv_contract import Level

_ARGUMENTS = ("--backend", "vllm")
_MOVES = 25


def survey(topologies: int, life_cycles: int, judge: Judge, seed: int, failures: Path) -> Run:
    """Every generated case has the policy `vllm`. A new failure is saved under `failures`."""
    started, backend = time.perf_counter(), VllmBackend()
    backend.policies = ("vllm",)
    candidate = Candidate(Completed(backend, "vllm"), _ARGUMENTS)
    results, notes = [], []
    sizes: dict[Level, int] = {"plan": topologies, "allocate": life_cycles}
    for level, examples in sizes.items():
        exploration = Exploration(candidate, judge, seed)
        blank = Result(backend.name, _ARGUMENTS, "generated", level, "survey")
        result = blank.of(partial(_explore, exploration, level, examples))
        if result.reproducer is not None:
            path = failures / f"vllm-{level}.json"
            write_atomically(path, case_text(result.reproducer))
            result = result.replayed_by(str(path))
        results.append(result)
        notes += _tally(level, exploration.counts)
    results += [reproduce(kind) for kind in KINDS]
    return Run(results, {"seed": str(seed), "judge": judge}, notes, time.perf_counter() - started)


def reproduce(kind: str) -> Result:
    """A known failure, or a fixed one if its reproducer passes."""
    (case,) = load_cases(REPRODUCERS / f"{kind}.json").values()
    candidate = Candidate(Completed(Strict(), "vllm"), _ARGUMENTS)
    level = "allocate" if case.events else levels_of(case)[0]
    blank = Result(candidate.backend.name, _ARGUMENTS, "reproducers", level, kind)
    result = blank.of(partial(golden_trial(case, candidate).run, level))
    if result.status == "skipped":
        return result
    return replace(result, status="known" if result.finding else "fixed", reason=KINDS[kind])


def _explore(exploration: Exploration, level: Level, examples: int) -> None:
    try:
        if level == "plan":
            exploration.plans(level, examples)
        else:
            exploration.life_cycles(level, examples, _MOVES)
    except Mismatch as failure:
        if failure.case is None:
            raise
        trial = Trial(failure.case, exploration.candidate, exploration.judge)
        raise shrink(failure, trial) from None


def _tally(level: Level, counts: Counter[str]) -> list[str]:
    """The cases that were judged, and those that ended early, the known kinds first."""
    events = f", over {counts['events']:,} events" if counts["events"] else ""
    known = {f"skipped: {KnownFailure(kind)}": f"known failure {kind}" for kind in KINDS}
    skips = {key: key for key in sorted(counts) if key.startswith("skipped: ") and key not in known}
    lines = [f"  {counts[key]:,} {text}" for key, text in (known | skips).items() if counts[key]]
    return [f"generated/{level}: {counts['cases']:,} cases judged{events}", *lines]
