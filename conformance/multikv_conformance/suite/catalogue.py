"""Every check of the suite, and the share of them that a run takes."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, cast, get_args

from multikv_conformance.backends.candidate import REFERENCE, Candidate
from multikv_conformance.cases.buckets import (
    EVERY_CUT,
    EVERY_PROMOTION,
    EVERY_RESIZING,
    HARD_TO_PACK,
)
from multikv_conformance.cases.limits import LIMITS
from multikv_conformance.cases.named import Named, with_equal_pages
from multikv_conformance.cases.overlaps import MEMORY_BYTES, near_overlaps
from multikv_conformance.cases.scenarios import SCENARIOS
from multikv_conformance.cases.topologies import AWKWARD, FAR_APART, ONE_TOKEN, PROMOTED
from multikv_conformance.golden.check import golden_trial
from multikv_conformance.golden.shipped import shipped_cases
from multikv_conformance.judges.cost import check_search, needless_cost
from multikv_conformance.judges.finding import Mismatch
from multikv_conformance.judges.notes import departures
from multikv_conformance.judges.trial import Trial, levels_of
from multikv_conformance.suite.settings import Settings
from multikv_contract import LEVELS, Layout, Level, Policy, Topology, Unsupported
from multikv_models.miniatures import MINIATURES
from multikv_models.own.config import shipped_miniatures
from multikv_reference.optimal import MOST_CACHES

if TYPE_CHECKING:
    from multikv_models.own.model import OwnModel

_POLICIES: tuple[Policy, ...] = ("published", "vllm", "optimal")
# Triton's interpreter runs the four ways of batching on each family, and each other scenario once.
_INTERPRETED = {
    "glm-miniature": ("whole-prefill", "chunked-prefill", "decode", "ragged", "snapshot"),
    "qwen-miniature": ("whole-prefill", "chunked-prefill", "decode", "ragged", "rollback"),
    "deepseek-miniature": ("whole-prefill", "chunked-prefill", "decode", "ragged", "eviction"),
    "glm-ring": ("prefix-hit", "fork"),
    "qwen-ring": ("preemption",),
}
# Level: checks, examples in each, and moves in each example.
_GENERATED: dict[Level, tuple[int, int, int]] = {
    "plan": (8, 100, 0),
    "index": (2, 40, 0),
    "allocate": (3, 16, 25),
    "store": (2, 8, 6),
}
_OVERLAPS = 300
# A user's model with more caches than this is deep: it runs these, and `mixed` under one packing.
_FEW_CACHES = 16
_LIFE_CYCLE = ("chunked-prefill", "prefix-hit", "preemption")


@dataclass(frozen=True)
class Check:
    """`run` raises `Mismatch` or `Unsupported`, and returns counts for the report."""

    row: str
    level: Level
    name: str
    run: Callable[[], Counter[str] | None]

    @property
    def case(self) -> str:
        return f"{self.row}/{self.level}/{self.name}"


def catalogue(candidate: Candidate, settings: Settings) -> list[Check]:
    """Level by level, the small miniatures first. A level that is not implemented is one skip."""
    checks: list[Check] = []
    for level in (level for level in LEVELS if level in settings.levels):
        if level not in candidate.levels:
            checks.append(Check("all", level, "all", partial(_not_implemented, level)))
        elif candidate.slow and level in ("plan", "index"):  # no kernel runs there
            continue
        elif settings.model is not None:
            checks += _of_model(candidate, settings, level, settings.model)
        else:
            checks += _named(candidate, settings, level)
            if level == "store":
                checks.append(
                    Check("awkward", level, "arithmetic", partial(_arithmetic, candidate))
                )
            checks += _refusals(candidate) if level == "store" and not candidate.slow else ()
            checks += _golden(candidate, settings, level)
            checks += _generated(candidate, settings, level)
    return checks


def _not_implemented(level: Level) -> None:
    raise Unsupported(f"the backend does not implement the level {level}")


def _packings(topology: Topology, candidate: Candidate) -> list[Named]:
    """Every policy and layout; first those that the candidate has, for the first is the usual."""
    policies = (*_POLICIES, "own") if "own" in candidate.policies else _POLICIES
    packings = []
    for policy, layout in product(policies, cast(tuple[Layout, ...], get_args(Layout))):
        uniform = layout == "layer" or (policy == "vllm" and layout == "pools")
        packings.append(Named(with_equal_pages(topology) if uniform else topology, policy, layout))
    return sorted(packings, key=lambda named: not _has(candidate, named))


def _judged_packings(topology: Topology, candidate: Candidate, level: Level) -> list[Named]:
    """Where the reference has no `optimal` plan of so many caches, that is one skip."""
    packings = _packings(topology, candidate)
    if candidate.backend.part is REFERENCE and len(topology.caches) > MOST_CACHES:
        return [p for p in packings if p.policy != "optimal" or level == "plan"]
    return packings


def _has(candidate: Candidate, named: Named) -> bool:
    return named.policy in candidate.policies and named.layout in candidate.layouts


def _named(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    for named in _named_cases(candidate, settings.thorough, level):
        trial = partial(named.trial, candidate, settings.judge)
        yield Check(named.topology.name, level, named.name, partial(_run, trial, level))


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
    for named in _own_cases(model.topology, candidate, settings.thorough, level):
        trial = partial(named.trial, candidate, settings.judge)
        run = partial(_run_own, trial, model) if level == "forward" else partial(_run, trial, level)
        yield Check(named.topology.name, level, named.name, run)


def _own_cases(
    topology: Topology, candidate: Candidate, thorough: bool, level: Level
) -> Iterator[Named]:
    packings = _judged_packings(topology, candidate, level)
    if level in ("plan", "index"):
        yield from packings
        return
    deep = len(topology.caches) > _FEW_CACHES
    for (number, packing), scenario in product(enumerate(packings), SCENARIOS):
        if candidate.slow:
            wanted = number == 0 and (thorough or scenario == ("short" if deep else "mixed"))
        elif deep and level != "allocate" and not thorough:
            wanted = number == 0 and scenario in ("mixed", *_LIFE_CYCLE * (level == "forward"))
        else:
            wanted = number == 0 or scenario == "mixed" or (thorough and not deep)
        if wanted:
            yield replace(packing, scenario=scenario)


def _run_own(make_trial: Callable[[], Trial], model: "OwnModel") -> None:
    from multikv_conformance.judges.own_model import judge_own_model

    trial = make_trial()
    with _without_reproducer(trial, "forward"):
        judge_own_model(trial, model)


def _run(make_trial: Callable[[], Trial], level: Level) -> Counter[str]:
    trial = make_trial()
    trial.run(level)
    if level != "plan":
        return Counter()
    check_search(trial)
    return Counter([*needless_cost(trial), *departures(trial)])


def _named_cases(candidate: Candidate, thorough: bool, level: Level) -> Iterator[Named]:
    if level in ("allocate", "store"):
        for story in ("chunked-prefill", "neighbours")[: 1 if candidate.slow else None]:
            yield Named(PROMOTED, "vllm", scenario=story, options={"hybrid": False})
        yield Named(FAR_APART, scenario="chunked-prefill", requests=1)
    rows = {name: miniature.topology for name, miniature in MINIATURES.items()}
    for row, topology in (rows if level == "forward" else rows | {"awkward": AWKWARD}).items():
        packings = _judged_packings(topology, candidate, level)
        if level in ("plan", "index"):
            yield from packings
            continue
        miniature = row if row in MINIATURES else None
        for (number, packing), scenario in product(enumerate(packings), SCENARIOS):
            if _is_wanted(row, level, scenario, number == 0, thorough, candidate.slow):
                yield replace(packing, scenario=scenario, miniature=miniature)
        for (number, packing), scenario in product(enumerate(packings), LIMITS):
            if _is_limit_wanted(row, level, scenario, number, thorough) and not candidate.slow:
                yield replace(packing, scenario=scenario)
    if level == "allocate" and not candidate.slow:
        yield from (Named(ONE_TOKEN, scenario=story) for story in ("near-misses", "ragged"))
    if level == "plan":
        yield Named(EVERY_PROMOTION, "vllm", "layer", options={"hybrid": False})
        yield Named(EVERY_CUT, "vllm", "block")
        yield Named(EVERY_RESIZING, "vllm", "pools")
        yield Named(HARD_TO_PACK, "optimal", options={"max_groups": 5})


def _is_wanted(row: str, level: Level, scenario: str, usual: bool, every: bool, slow: bool) -> bool:
    """Every scenario runs under the usual packing, and `mixed` under every packing.

    The costly levels take less than that, unless the run is thorough.
    """
    deep = row in MINIATURES and MINIATURES[row].deep
    if slow and (deep or not usual):
        return False
    if every:
        return usual or scenario == "mixed" or not deep
    if slow and level == "forward":
        return scenario in _INTERPRETED[row]
    if level == "store" and (deep or (slow and row != "awkward")):
        return usual and scenario == "short"
    if slow or (deep and level != "allocate") or (level == "store" and row != "awkward"):
        return usual and scenario == "mixed"
    return usual or scenario == "mixed"


def _is_limit_wanted(row: str, level: Level, scenario: str, packing: int, every: bool) -> bool:
    """The limits need no model. The first three packings are the three layouts."""
    if level == "forward" or (row in MINIATURES and MINIATURES[row].deep):
        return False
    if level == "store":
        return row == "awkward" and (every or (packing == 0 and scenario == "neighbours"))
    return every or packing == 0 or (row == "awkward" and packing < 3)


@contextmanager
def _without_reproducer(trial: Trial, level: Level = "store") -> Iterator[None]:
    """For inputs that no golden file can state. The failure names its check to run again."""
    try:
        with trial.judging(level):
            yield
    except Mismatch as failure:
        failure.case = None
        raise


def _arithmetic(candidate: Candidate) -> None:
    from multikv_conformance.judges.arithmetic import check_arithmetic

    trial = replace(_packings(AWKWARD, candidate)[0], scenario="short").trial(candidate)
    with _without_reproducer(trial):
        check_arithmetic(trial)


def _refusals(candidate: Candidate) -> Iterator[Check]:
    def overlaps() -> None:
        from multikv_conformance.judges.refusals import check_overlap_refused

        for topology, plan in near_overlaps(_OVERLAPS):
            check_overlap_refused(candidate.backend, topology, plan, MEMORY_BYTES)

    def slots() -> None:
        from multikv_conformance.judges.refusals import check_slots_refused

        trial = replace(_packings(AWKWARD, candidate)[0], scenario="short").trial(candidate)
        case = trial.case
        with _without_reproducer(trial):
            check_slots_refused(candidate.backend, case.topology, case.options, trial.plan)

    def run(check: Callable[[], None]) -> None:
        if candidate.arguments[0] == "--exec":
            raise Unsupported("an engine is sent only valid input")
        check()

    yield Check("awkward", "store", "overlapping-pages", partial(run, overlaps))
    yield Check("awkward", "store", "wrong-slots", partial(run, slots))


def _golden(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    if settings.judge == "exact" and not candidate.slow:
        for name, case in shipped_cases().items():
            if level in levels_of(case):
                run = partial(golden_trial(case, candidate).run, level)
                yield Check(case.topology.name, level, f"golden-{name}", run)


def _generated(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    def explore(seed: int) -> Counter[str]:
        from multikv_conformance.cases.explore import Exploration

        exploration = Exploration(candidate, settings.judge, seed)
        if moves:
            exploration.life_cycles(level, examples, moves)
        else:
            exploration.plans(level, examples)
        return exploration.counts

    checks, examples, moves = _GENERATED.get(level, (0, 0, 0))
    if candidate.slow:
        checks = min(checks, 1) if settings.thorough else 0
    elif settings.thorough:
        checks *= 5
    for number in range(checks):
        run = partial(explore, settings.seed * 1000 + number)
        yield Check("generated", level, f"part-{number}", run)
