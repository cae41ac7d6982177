"""Judging a candidate on generated cases. Each case comes from a seed of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from random import Random

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.cases.generated import generated_case
from multikv_conformance.cases.traffic import life_cycle
from multikv_conformance.cases.workloads import STYLES, Style, served_case, with_workload
from multikv_conformance.declared import within
from multikv_conformance.measures import with_late_blocks
from multikv_conformance.runner.cost import check_search
from multikv_conformance.runner.planned import Judge, prescribes_overlap
from multikv_conformance.runner.several import several
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.finding import Inapplicable, Notes
from multikv_contract import Case, Level, Topology


@dataclass(frozen=True)
class Exploration:
    """Each method judges so many `examples`, and counts them in its notes as `cases`."""

    candidate: Candidate
    judge: Judge
    seed: int

    def plans(self, level: Level, examples: int) -> Notes:
        """The plan or the index level."""

        def run(seed: str, notes: Notes) -> None:
            case = _case(
                seed,
                self.candidate.policies,
                self.candidate.layouts,
                self.candidate.limits,
                runs=False,
            )
            trial = self._trial(case, notes, overlapping=self.judge == "exact")
            trial.run(level)
            if level == "plan":
                check_search(trial)

        return self._each(run, examples)

    def life_cycles(self, level: Level, examples: int, moves: int) -> Notes:
        """The allocate level, or with it the store."""

        def run(seed: str, notes: Notes) -> None:
            case = _case(
                seed,
                self.candidate.policies,
                self.candidate.layouts,
                self.candidate.limits,
                runs=True,
            )
            trial = self._trial(case, notes)
            with trial.judging(level):
                fills = level == "allocate"
                events = life_cycle(
                    Random(seed), trial.plan, case.options, moves, fills, notes.seen
                )
            replace(trial, case=replace(case, events=events)).run(level)

        return self._each(run, examples)

    def workloads(
        self, examples: int, topology: Topology | None = None, styles: Sequence[Style] = STYLES
    ) -> Notes:
        """The allocate level, under the candidate's own scheduler or else the reference's."""
        candidate = self.candidate

        def run(seed: str, notes: Notes) -> None:
            random, offer = Random(seed), candidate.backend.offer
            style = random.choice(styles)
            case, serving = served_case(
                random, style, topology, candidate.policies, candidate.layouts, offer
            )
            case = replace(case, topology=within(case.topology, candidate.limits))
            roomy = self._trial(case, notes)
            with roomy.judging("allocate"):
                plan = roomy.plan
                if candidate.own_block_ids and not candidate.backend.schedules:
                    plan = with_late_blocks(plan, case.options)
                case = with_workload(random, style, case, plan, serving, offer)
            replace(roomy, case=case).run("allocate")

        return self._each(run, examples)

    def _trial(self, case: Case, notes: Notes, *, overlapping: bool = False) -> Trial:
        if not overlapping and prescribes_overlap(case):
            raise Inapplicable("the policy's own rule overlaps these pages")
        return Trial(case, self.candidate, self.judge, notes=notes)

    def _each(self, run: Callable[[str, Notes], None], examples: int) -> Notes:
        return several(partial(run, f"{self.seed}/{number}") for number in range(examples))


@lru_cache(maxsize=1024)
def _case(
    seed: str,
    policies: tuple[str, ...],
    layouts: tuple[str, ...],
    limits: tuple[str, ...],
    *,
    runs: bool,
) -> Case:
    """Making a case takes longer than judging it, so backends share the cases."""
    return generated_case(Random(seed), policies, layouts, limits, runs=runs)
