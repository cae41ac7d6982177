"""Every check of a run."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

from multikv_conformance.backends.candidate import REFERENCE, Candidate
from multikv_conformance.cases.brief import BRIEF
from multikv_conformance.cases.edges import EDGES
from multikv_conformance.cases.large import ARITHMETIC, DEAR
from multikv_conformance.cases.overlaps import MEMORY_BYTES, near_overlaps
from multikv_conformance.cases.parts import parts, staged
from multikv_conformance.cases.served_shapes import SERVED
from multikv_conformance.cases.sparse import SPARSE, far_apart
from multikv_conformance.cases.topologies import AWKWARD
from multikv_conformance.cases.workloads import TIERED
from multikv_conformance.golden.check import golden_trial
from multikv_conformance.golden.shipped import shipped_cases
from multikv_conformance.runner.check import Check
from multikv_conformance.runner.cost import check_search, measure_plan
from multikv_conformance.runner.explore import Exploration
from multikv_conformance.runner.named import Named
from multikv_conformance.runner.sequences import generated_life_cycles
from multikv_conformance.runner.several import several
from multikv_conformance.runner.trial import Trial, levels_of
from multikv_conformance.suite.ranks import rank_checks
from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.share import SHALLOW, named_cases, own_cases, swept_cases, usual
from multikv_conformance.verdict.finding import Mismatch, Notes
from multikv_contract import LEVELS, Level
from multikv_models.checkpoints import CHECKPOINTS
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
_DEAR = 8
_EDGES = 2  # checks of each kind
_FOR_EDGES = 2  # the workloads that each other check of a dear backend gives up for them
_OVERLAPS = 600
_LIFE_CYCLES = 4, 8  # checks on each checkpoint, and life cycles in each


def catalogue(candidate: Candidate, settings: Settings) -> list[Check]:
    """Level by level, the small miniatures first. What the candidate lacks has no check."""
    checks: list[Check] = []
    for level in candidate.levels:
        if level not in (settings.levels or LEVELS):
            continue
        if candidate.slow and level in ("plan", "index"):  # no kernel runs there
            continue
        if level == "forward" and candidate.backend.shows_only_logits:
            checks += _life_cycles(candidate, settings)
            continue
        if settings.model is not None:
            found = list(_of_model(candidate, settings, level, settings.model))
        else:
            makers = (
                _named,
                _swept,
                _stages,
                rank_checks,
                _arithmetic,
                _refusals,
                _golden,
                _generated,
                _edges,
                _workloads,
            )
            found = [check for make in makers for check in make(candidate, settings, level)]
            if _is_dear(candidate, settings):
                others = [check for check in found if "workloads-" not in check.name]
                found = [
                    *others[::_DEAR],
                    *(check for check in found if "workloads-" in check.name),
                ]
        checks += [replace(check, needs=_needs(candidate, settings, level)) for check in found]
    return checks


def _is_dear(candidate: Candidate, settings: Settings) -> bool:
    """A scheduler whose steps are slow says `dear`, and gets a share of each kind of case."""
    return getattr(candidate.backend.part, "dear", False) and not settings.thorough


def _needs(candidate: Candidate, settings: Settings, level: Level) -> tuple[Level, ...]:
    """The earlier levels that a check runs on. A named policy's plan is the reference's."""
    used = {
        "plan": settings.judge != "exact"
        or "own" in candidate.policies
        or (level == "forward" and not candidate.serves_models),
        "index": level != "allocate",
        "allocate": not candidate.backend.schedules,
        "store": True,
    }
    return tuple(each for each in LEVELS[: LEVELS.index(level)] if used[each])


def _swept(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    def run(named: Named, notes: Notes) -> None:
        replace(named.trial(candidate, settings.judge), notes=notes).run(level)

    for row, cases in swept_cases(candidate, level):
        runs = [partial(run, named) for named in cases]
        yield Check(candidate, row, level, cases[0].name, partial(several, runs))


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
        measure_plan(trial, notes)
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


def _stages(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    """The plans of pipeline stages, on which some groups have no member."""

    def run(named: Named) -> None:
        whole = named.trial(candidate, settings.judge)
        with _without_reproducer(whole, level):
            first, *others = whole.packed.groups
            groups = (first, replace(first, caches=()), *others)
            replace(whole, given_plan=replace(whole.packed, groups=groups)).run(level)
            for part in parts(whole.case.topology):
                case = replace(whole.case, topology=part)
                replace(whole, case=case, given_plan=staged(whole.packed, part)).run(level)

    for topology in (AWKWARD, *SHALLOW) if level == "index" else ():
        for named in usual(topology, candidate):
            yield Check(candidate, topology.name, level, "empty-group", partial(run, named))


def _arithmetic(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    def run(named: Named) -> Notes:
        from multikv_conformance.judges.arithmetic import check_arithmetic
        from multikv_conformance.runner.replay import steps
        from multikv_conformance.runner.stores import opened

        trial = named.trial(candidate)
        with _without_reproducer(trial), opened(trial, level) as dirty:
            stepped = (each for _, each in steps(trial))
            check_arithmetic(dirty, trial.case, stepped, narrows=not candidate.is_engine)
        return trial.notes

    served = SERVED if candidate.backend.traits.interpreted else ()
    for topology, scenario in (*ARITHMETIC, *served) if level == "store" else ():
        is_idle = candidate.is_slow(level) or candidate.backend.part is REFERENCE
        if topology in DEAR and is_idle and not settings.thorough:
            continue
        for named in usual(topology, candidate, scenario=scenario):
            yield Check(candidate, topology.name, level, "arithmetic", partial(run, named))
    for topology, story in SPARSE if level == "store" else ():
        # An interpreter runs on a CPU, where a huge pool costs no memory.
        form = far_apart(topology) if candidate.backend.traits.interpreted else topology
        is_idle = candidate.slow or candidate.backend.part is REFERENCE
        for named in usual(form, candidate, scenario=story)[: settings.thorough or not is_idle]:
            yield Check(candidate, topology.name, level, "arithmetic", partial(run, named))


def _refusals(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    """The protocol promises an engine valid input."""

    def overlaps() -> None:
        from multikv_conformance.judges.refusals import check_overlap_refused

        for topology, plan in near_overlaps(_OVERLAPS):
            check_overlap_refused(candidate.backend, topology, plan, MEMORY_BYTES)

    def slots(named: Named) -> None:
        from multikv_conformance.judges.refusals import check_slots_refused

        trial = named.trial(candidate)
        case = trial.case
        with _without_reproducer(trial):
            check_slots_refused(candidate.backend, case.topology, case.options, trial.plan)

    if level == "store" and not (candidate.is_slow(level) or candidate.is_engine):
        yield Check(candidate, "awkward", level, "overlapping-pages", overlaps)
        for named in usual(AWKWARD, candidate, scenario="short"):
            yield Check(candidate, "awkward", level, "wrong-slots", partial(slots, named))


def _golden(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    if settings.judge == "exact" and not candidate.is_slow(level):
        for name, case in shipped_cases().items():
            if level in levels_of(case) and candidate.takes(case):
                run = partial(golden_trial(case, candidate).run, level)
                yield Check(candidate, case.topology.name, level, f"golden-{name}", run)


def _generated(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    checks, examples, moves = _GENERATED.get(level, (0, 0, 0))
    if candidate.is_slow(level):
        checks = min(checks, 1) if settings.thorough else 0
    elif settings.thorough:
        checks *= 5
    for number in range(checks):
        exploration = Exploration(candidate, settings.judge, settings.seed * 1000 + number)
        run = partial(exploration.plans, level, examples)
        if moves:
            run = partial(exploration.life_cycles, level, examples, moves)
        yield Check(candidate, "generated", level, f"part-{number}", run)


def _workloads(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    """On each family's topology, and on generated ones. A scheduler of its own gets far more."""
    if level != "allocate" or candidate.slow:
        return
    share, generated, examples = _WORKLOADS[candidate.backend.schedules]
    if _is_dear(candidate, settings):
        examples = examples // _DEAR - _FOR_EDGES * bool(candidate.backend.offer.tight_settings)
    shallow = [topology for topology in SHALLOW if not topology.borrows]
    rounds = range(share * (5 if settings.thorough else 1))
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
    slow = range((5 if settings.thorough else 1) * bool(candidate.backend.offer.slow_settings))
    for seed, (part, (style, brief)) in enumerate(product(slow, BRIEF.items())):
        exploration = Exploration(candidate, settings.judge, settings.seed * 1000 + 700 + seed)
        run = partial(exploration.slow_workloads, *brief)
        yield Check(candidate, "generated", "allocate", f"worker-{style}-{part}", run)


def _edges(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    if level != "allocate" or candidate.slow or not candidate.backend.offer.tight_settings:
        return
    parts = range(_EDGES * (5 if settings.thorough else 1))
    for seed, (part, (name, (examples, styles))) in enumerate(product(parts, EDGES.items())):
        exploration = Exploration(candidate, settings.judge, settings.seed * 1000 + 800 + seed)
        run = partial(exploration.workloads, examples, None, styles)
        yield Check(candidate, "generated", "allocate", f"workloads-{name}-{part}", run)


def _life_cycles(candidate: Candidate, settings: Settings) -> Iterator[Check]:
    """No checkpoint is made from a user's config, so with one there is no check."""
    checks, examples = _LIFE_CYCLES
    parts = range(0 if settings.model else checks * (5 if settings.thorough else 1))
    for part, name in product(parts, CHECKPOINTS):
        seeds = [f"{settings.seed}/{part}/{number}" for number in range(examples)]
        run = partial(generated_life_cycles, candidate, name, seeds)
        yield Check(candidate, name, "forward", f"life-cycles-{part}", run)
