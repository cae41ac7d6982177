"""Judging a candidate on generated cases. Hypothesis generates; `shrink` makes a failure small."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from random import Random

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.cases.generated import RANDOMS, cases
from multikv_conformance.judges.cost import check_search
from multikv_conformance.judges.finding import Mismatch
from multikv_conformance.judges.trial import Judge, Trial, prescribes_overlap
from multikv_contract import Case, Event, Level, Unsupported


@dataclass
class Exploration:
    """`counts` gathers the cases judged, the reasons for skips, and the features reached."""

    candidate: Candidate
    judge: Judge
    seed: int
    counts: Counter[str] = field(default_factory=Counter)
    _failure: Mismatch | None = None

    def plans(self, level: Level, examples: int) -> None:
        """The plan or the index level."""
        candidate = self.candidate
        for case in _drawn(candidate.policies, candidate.layouts, self.seed, examples):
            self.attempt(partial(self._judge, case, level))
        self._conclude()

    def life_cycles(self, level: Level, examples: int, steps: int) -> None:
        """The allocate level, or with it the store."""
        from multikv_conformance.cases.life import Life

        exploration = self

        class LifeCycle(RuleBasedStateMachine):
            life: Life | None = None

            @initialize(case=cases(self.candidate.policies, self.candidate.layouts, runs=True))
            def start(self, case: Case) -> None:
                trial = Trial(case, exploration.candidate, exploration.judge)
                exploration.attempt(
                    lambda: setattr(self, "life", Life(trial, level, exploration.counts))
                )

            @rule(random=RANDOMS)
            def busy(self, random: Random) -> None:
                self.live(lambda life: life.traffic.busy(random))

            @rule(random=RANDOMS, move=st.sampled_from(Life.MOVES))
            def one_move(self, random: Random, move: str) -> None:
                self.live(lambda life: getattr(life.traffic, move)(random))

            def teardown(self) -> None:
                self.live(Life.ending)

            def live(self, events: Callable[[Life], Iterator[Event]]) -> None:
                life = self.life
                if life is not None and not exploration.attempt(lambda: life.live(events(life))):
                    self.life = None

        machine = hypothesis.seed(self.seed)(LifeCycle)
        run_state_machine_as_test(machine, settings=_settings(examples, steps))
        self._conclude()

    def attempt(self, judge: Callable[[], None]) -> bool:
        """Keeps the first failure from Hypothesis, which would replay it on a dead engine."""
        if self._failure is None:
            try:
                judge()
            except Unsupported as skip:
                self.counts[f"skipped: {skip}"] += 1
            except Mismatch as failure:
                self._failure = failure
            else:
                return True
        return False

    def _judge(self, case: Case, level: Level) -> None:
        if self.judge == "invariants" and prescribes_overlap(case):
            raise Unsupported("the policy's own rule overlaps these pages")
        trial = Trial(case, self.candidate, self.judge)
        trial.run(level)
        if level == "plan":
            check_search(trial)
        self.counts["cases"] += 1

    def _conclude(self) -> None:
        if self._failure is not None:
            raise self._failure
        if not self.counts["cases"]:
            reasons = [key.removeprefix("skipped: ") for key, _ in self.counts.most_common(1)]
            raise Unsupported(f"no generated case could be judged: {''.join(reasons)}")


@lru_cache(maxsize=16)
def _drawn(
    policies: tuple[str, ...], layouts: tuple[str, ...], seed: int, examples: int
) -> list[Case]:
    """Drawing a case takes longer than judging it, so backends share the cases."""
    drawn: list[Case] = []

    @hypothesis.seed(seed)
    @_settings(examples)
    @given(cases(policies, layouts, runs=False))
    def draw(case: Case) -> None:
        drawn.append(case)

    draw()
    return drawn


def _settings(examples: int, steps: int = 1) -> hypothesis.settings:
    return hypothesis.settings(
        max_examples=examples,
        stateful_step_count=steps,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
