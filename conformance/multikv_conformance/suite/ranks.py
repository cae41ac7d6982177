"""The checks of a backend that declares pipeline stages or decode context parallelism."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from random import Random

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.cases.generated import generated_case
from multikv_conformance.cases.ranks import deployments, stages_of, with_ranks
from multikv_conformance.cases.topologies import AWKWARD
from multikv_conformance.runner.check import Check
from multikv_conformance.runner.named import Named
from multikv_conformance.runner.planned import prescribes_overlap
from multikv_conformance.runner.several import several
from multikv_conformance.runner.trial import Trial
from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.share import SHALLOW, usual
from multikv_conformance.verdict.finding import Inapplicable, Notes
from multikv_contract import Case, Level

_GENERATED: dict[Level, int] = {"plan": 120, "index": 30}
Words = tuple[str, ...]


def rank_checks(candidate: Candidate, settings: Settings, level: Level) -> Iterator[Check]:
    """Each case is judged on every one of its stages."""
    words = candidate.parallelism
    if not words or level not in _GENERATED:
        return

    def judge(case: Case, notes: Notes) -> None:
        if settings.judge != "exact" and prescribes_overlap(case):
            raise Inapplicable("the policy's own rule overlaps these pages")
        Trial(case, candidate, settings.judge, notes=notes).run(level)

    def run(cases: Callable[[], Iterable[Case]]) -> Notes:
        return several(partial(judge, stage) for case in cases() for stage in stages_of(case))

    def deployed(named: Named) -> Iterable[Case]:
        return deployments(named.trial(candidate).case, words)

    def generated(part: int) -> Iterator[Case]:
        for number in range(_GENERATED[level]):
            seed = f"ranks/{settings.seed}/{part}/{number}"
            yield rank_case(seed, candidate.policies, candidate.layouts, candidate.limits, words)

    for topology in (AWKWARD, *SHALLOW):
        for named in usual(topology, candidate):
            cases = partial(deployed, named)
            yield Check(candidate, "ranks", level, topology.name, partial(run, cases))
    for part in range(10 if settings.thorough else 1):
        drawn = partial(generated, part)
        yield Check(candidate, "ranks", level, f"generated-{part}", partial(run, drawn))


@lru_cache(maxsize=256)
def rank_case(seed: str, policies: Words, layouts: Words, limits: Words, words: Words) -> Case:
    """Making a case takes longer than judging it, so backends share the cases."""
    random = Random(seed)
    return with_ranks(random, generated_case(random, policies, layouts, limits, runs=False), words)
