"""Every check of a run."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.cases.large import ARITHMETIC
from multikv_conformance.cases.overlaps import MEMORY_BYTES, near_overlaps
from multikv_conformance.cases.topologies import AWKWARD
from multikv_conformance.cases.workloads import TIERED
from multikv_conformance.golden.check import golden_trial
from multikv_conformance.golden.shipped import shipped_cases
from multikv_conformance.runner.check import Check
from multikv_conformance.runner.cost import check_search, departures, needless_cost
from multikv_conformance.runner.explore import Exploration
from multikv_conformance.runner.trial import Trial, levels_of
from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.share import named_cases, own_cases, usual_packing
from multikv_conformance.verdict.finding import Mismatch, Notes
from multikv_contract import LEVELS, Level, Topology, Unsupported
from multikv_models.miniatures import MINIATURES
from multikv_models.own.config import shipped_miniatures

if TYPE_CHECKING:
    from multikv_models.own.model import OwnModel

# Level: checks, examples in each, and moves in each example.
_GENERATED: dict[Level, tuple[int, int, int]] = {
    "plan": (10, 100, 0),
    "index": (2, 40, 0),
    "allocate": (3, 16, 25),
    "store": (2, 8, 6),
}
# By whether a backend schedules: rounds, generated checks in each, and workloads in each check.
_WORKLOADS = {False: (1, 2, 4), True: (3, 10, 60)}
_OVERLAPS = 600


def catalogue(candidate: Candidate, settings: Settings) -> list[Check]:
    """Level by level, the small miniatures first. A level that is not implemented is one skip."""
    checks: list[Check] = []
    for level in (level for level in LEVELS if level in (settings.levels or LEVELS)):
        if level not in candidate.levels:
            checks.append(Check(candidate, "all", level, "all", partial(_not_implemented, level)))
        elif candidate.slow and level in ("plan", "index"):  # no kernel runs there
            continue
        elif settings.model is not None:
            checks += _of_model(candidate, settings, level, settings.model)
        else:
            checks += _named(candidate, settings, level)
            if level == "index":
                checks.append(
                    Check(candidate, "awkward", level, "empty-group", partial(_stage, candidate))
                )
            checks += _arithmetic(candidate) if level == "store" else ()
            checks += _refusals(candidate) if level == "store" and not candidate.slow else ()
            checks += _golden(candidate, settings, level)
            checks += _generated(candidate, settings, level)
            checks += (
                _workloads(candidate, settings)
                if level == "allocate" and not candidate.slow
                else ()
            )
    return checks


def _not_implemented(level: Level) -> None:
    raise Unsupported(f"the backend does not implement the level {level}")


def _named(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    for named in named_cases(candidate, settings.thorough, level):
        trial = partial(named.trial, candidate, settings.judge)
        yield Check(candidate, named.topology.name, level, named.name, partial(_run, trial, level))


def own_model(config: str) -> "OwnModel | None":
    """The miniature of a user's config; None if its family has ours. Raises `BadInput`."""
    if shipped_miniatures(json.loads(config)):
        return None
    from multikv_conformance.judges.forward import TOLERANCE
    from multikv_models.own.model import load_own_model

    return load_own_model(config, TOLERANCE)


def _of_model(
    candidate: Candidate, settings: Settings, level: Level, config: str
) -> Iterator[Check]:
    model = own_model(config)
    if model is None:
        rows = {miniature.name for miniature in shipped_miniatures(json.loads(config))}
        yield from (check for check in _named(candidate, settings, level) if check.row in rows)
        return
    for named in own_cases(model.topology, candidate, settings.thorough, level):
        trial = partial(named.trial, candidate, settings.judge)
        run = partial(_run_own, trial, model) if level == "forward" else partial(_run, trial, level)
        yield Check(candidate, named.topology.name, level, named.name, run)


def _run_own(make_trial: Callable[[], Trial], model: "OwnModel") -> None:
    from multikv_conformance.runner.own_model import judge_own_model

    trial = make_trial()
    with _without_reproducer(trial, "forward"):
        judge_own_model(trial, model)


def _run(make_trial: Callable[[], Trial], level: Level) -> Notes:
    trial = make_trial()
    notes = trial.run(level)
    if level == "plan":
        check_search(trial)
        notes.warnings += needless_cost(trial)
        notes.departures += departures(trial)
    return notes


@contextmanager
def _without_reproducer(trial: Trial, level: Level = "store") -> Iterator[None]:
    """For inputs that no golden file can state. The failure names its check to run again."""
    try:
        with trial.judging(level):
            yield
    except Mismatch as failure:
        failure.case = None
        raise


def _stage(candidate: Candidate) -> None:
    """The plan of a pipeline stage, on which a group has no member."""
    whole = usual_packing(AWKWARD, candidate).trial(candidate)
    with _without_reproducer(whole, "index"):
        first, *others = whole.plan.groups
        groups = (first, replace(first, caches=()), *others)
        replace(whole, given_plan=replace(whole.plan, groups=groups)).run("index")


def _arithmetic(candidate: Candidate) -> Iterator[Check]:
    def run(topology: Topology, scenario: str) -> None:
        from multikv_conformance.judges.arithmetic import check_arithmetic
        from multikv_conformance.runner.replay import steps

        trial = replace(usual_packing(topology, candidate), scenario=scenario).trial(candidate)
        with _without_reproducer(trial):
            stepped, narrows = (each for _, each in steps(trial)), not candidate.is_engine
            check_arithmetic(candidate.backend, trial.case, trial.plan, stepped, narrows=narrows)

    for topology, scenario in ARITHMETIC:
        yield Check(
            candidate, topology.name, "store", "arithmetic", partial(run, topology, scenario)
        )


def _refusals(candidate: Candidate) -> Iterator[Check]:
    def overlaps() -> None:
        from multikv_conformance.judges.refusals import check_overlap_refused

        for topology, plan in near_overlaps(_OVERLAPS):
            check_overlap_refused(candidate.backend, topology, plan, MEMORY_BYTES)

    def slots() -> None:
        from multikv_conformance.judges.refusals import check_slots_refused

        trial = replace(usual_packing(AWKWARD, candidate), scenario="short").trial(candidate)
        case = trial.case
        with _without_reproducer(trial):
            check_slots_refused(candidate.backend, case.topology, case.options, trial.plan)

    def run(check: Callable[[], None]) -> None:
        if candidate.is_engine:
            raise Unsupported("an engine is sent only valid input")
        check()

    yield Check(candidate, "awkward", "store", "overlapping-pages", partial(run, overlaps))
    yield Check(candidate, "awkward", "store", "wrong-slots", partial(run, slots))


def _golden(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    if settings.judge == "exact" and not candidate.slow:
        for name, case in shipped_cases().items():
            if level in levels_of(case):
                run = partial(golden_trial(case, candidate).run, level)
                yield Check(candidate, case.topology.name, level, f"golden-{name}", run)


def _generated(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    checks, examples, moves = _GENERATED.get(level, (0, 0, 0))
    if candidate.slow:
        checks = min(checks, 1) if settings.thorough else 0
    elif settings.thorough:
        checks *= 5
    for number in range(checks):
        exploration = Exploration(candidate, settings.judge, settings.seed * 1000 + number)
        run = partial(exploration.plans, level, examples)
        if moves:
            run = partial(exploration.life_cycles, level, examples, moves)
        yield Check(candidate, "generated", level, f"part-{number}", run)


def _workloads(candidate: Candidate, settings: Settings) -> Iterator[Check]:
    """On each family's topology, and on generated ones. A scheduler of its own gets far more."""
    parts, generated, examples = _WORKLOADS[candidate.backend.schedules]
    shallow = [miniature.topology for miniature in MINIATURES.values() if not miniature.deep]
    rounds = range(parts * (5 if settings.thorough else 1))
    rows = [*shallow, *[None] * generated]
    for seed, (part, (number, topology)) in enumerate(product(rounds, enumerate(rows))):
        exploration = Exploration(candidate, settings.judge, settings.seed * 1000 + seed)
        row, name = (
            (topology.name, part)
            if topology
            else ("generated", part * generated + number - len(shallow))
        )
        run = partial(exploration.workloads, examples, topology)
        yield Check(candidate, row, "allocate", f"workloads-{name}", run)
    for number in range(4 * len(rounds) if "load" in candidate.backend.offer.abilities else 0):
        exploration = Exploration(candidate, settings.judge, settings.seed * 1000 + 500 + number)
        run = partial(exploration.workloads, examples, None, [TIERED])
        yield Check(candidate, "generated", "allocate", f"workloads-tiered-{number}", run)
