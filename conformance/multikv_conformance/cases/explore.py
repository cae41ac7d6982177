"""Judging a candidate on generated cases. Hypothesis generates; `shrink` makes a failure small."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.cases.generated import cases
from multikv_conformance.judges.finding import Mismatch
from multikv_conformance.judges.trial import Judge, Trial, prescribes_overlap
from multikv_contract import Case, Event, Level, Unsupported

_RANDOM = st.builds(Random, st.integers(0, 2**32))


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

        @hypothesis.seed(self.seed)
        @_settings(examples)
        @given(self._cases(runs=False))
        def explore(case: Case) -> None:
            self.attempt(lambda: self._judge(case, level))

        explore()
        self._conclude()

    def life_cycles(self, level: Level, examples: int, steps: int) -> None:
        """The allocate level, or with it the store."""
        from multikv_conformance.cases.life import Life

        exploration = self

        class LifeCycle(RuleBasedStateMachine):
            life: Life | None = None

            @initialize(case=self._cases(runs=True))
            def start(self, case: Case) -> None:
                trial = Trial(case, exploration.candidate, exploration.judge)
                exploration.attempt(
                    lambda: setattr(self, "life", Life(trial, level, exploration.counts))
                )

            @rule(random=_RANDOM)
            def busy(self, random: Random) -> None:
                self.live(lambda life: life.traffic.busy(random))

            @rule(random=_RANDOM, move=st.sampled_from(Life.MOVES))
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

    def _cases(self, *, runs: bool) -> st.SearchStrategy[Case]:
        return cases(self.candidate.policies, self.candidate.layouts, runs=runs)

    def _judge(self, case: Case, level: Level) -> None:
        if self.judge == "invariants" and prescribes_overlap(case):
            raise Unsupported("the policy's own rule overlaps these pages")
        Trial(case, self.candidate, self.judge).run(level)
        self.counts["cases"] += 1

    def _conclude(self) -> None:
        if self._failure is not None:
            raise self._failure
        if not self.counts["cases"]:
            reasons = [key.removeprefix("skipped: ") for key, _ in self.counts.most_common(1)]
            raise Unsupported(f"no generated case could be judged: {''.join(reasons)}")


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
