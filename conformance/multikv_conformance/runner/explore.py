"""Judging a candidate on generated cases. Each case comes from a seed of its own."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import repeat, takewhile
from random import Random

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.cases.generated import generated_case
from multikv_conformance.cases.situations import Choice, Reach, reach
from multikv_conformance.cases.traffic import life_cycle
from multikv_conformance.cases.workloads import STYLES, Style, served_case, with_workload
from multikv_conformance.declared import within
from multikv_conformance.measures import with_late_blocks
from multikv_conformance.runner.auditing import judge_workload
from multikv_conformance.runner.cost import check_search
from multikv_conformance.runner.planned import Judge, prescribes_overlap
from multikv_conformance.runner.several import several
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.finding import Inapplicable, Notes
from multikv_contract import Case, Level, Topology, Unsupported, trace
from multikv_contract.workload import Setting

_CUT_SHORT = 0.5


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

        def run(seed: str, notes: Notes) -> None:
            self._workload(Random(seed), styles, topology, notes).run("allocate")

        return self._each(run, examples)

    def slow_workloads(self, style: Style, examples: int, budget: int) -> Notes:
        """Those of the examples that reach most, with the slow settings, until the budget is spent.

        One that meets a known failure without these settings is passed over.
        """
        reaches = []
        for number in range(examples):
            with suppress(Unsupported):
                reaches.append(self._reach(Random(f"{self.seed}/{number}"), style))
        if not reaches:
            raise Unsupported("no workload ran without the slow settings")

        choice = Choice(Random(self.seed), reaches, self.candidate.backend.offer.slow_settings)
        left = float(budget)

        def run(notes: Notes) -> None:
            """One that ends in a known failure has reached only a part."""
            nonlocal left
            (taken, values), share = choice.take(), _CUT_SHORT
            try:
                self._run_slowly(taken.case, values, notes)
                share = 1
            finally:
                choice.ran(taken, values, share)
                left -= share * taken.cost

        return several(takewhile(lambda _: left > 0 and bool(choice.left), repeat(run)))

    def _reach(self, random: Random, style: Style) -> Reach:
        trial = self._workload(random, [style], None, Notes())
        case, lines = trial.case, list[trace.Record]()
        assert case.workload is not None
        with trial.judging("allocate"):
            given = case.topology, trial.plan, case.options, case.workload.serving
            scheduler = self.candidate.backend.scheduler(*given)
            header = scheduler.header
            judge_workload(scheduler, header, case.workload, Notes(), None, lines.append)
        return reach(case, header, lines)

    def _run_slowly(self, case: Case, values: dict[str, Setting], notes: Notes) -> None:
        workload = case.workload
        assert workload is not None
        serving = replace(workload.serving, settings=workload.serving.settings | values)
        self._trial(replace(case, workload=replace(workload, serving=serving)), notes).run(
            "allocate"
        )

    def _workload(
        self, random: Random, styles: Sequence[Style], topology: Topology | None, notes: Notes
    ) -> Trial:
        candidate, style = self.candidate, random.choice(styles)
        offer = candidate.backend.offer
        case, serving = served_case(
            random, style, topology, candidate.policies, candidate.layouts, offer
        )
        case = replace(case, topology=within(case.topology, candidate.limits))
        roomy = self._trial(case, notes)
        with roomy.judging("allocate"):
            plan = roomy.plan
            if candidate.own_block_ids and not candidate.backend.schedules:
                plan = with_late_blocks(plan, case.options)
            return replace(roomy, case=with_workload(random, style, case, plan, serving, offer))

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
