"""A trial: one case and one candidate, judged level by level."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, cast

from multikv_conformance.answers import index_answer, plan_answer
from multikv_conformance.backends.candidate import REFERENCE
from multikv_conformance.judges.index import check_accessors, compare_index
from multikv_conformance.judges.invariants import check_plan, check_stages
from multikv_conformance.judges.plan import compare_plan, with_absent_fields
from multikv_conformance.measures import plan_or_refusal, waste
from multikv_conformance.runner.planned import Planned, prescribes_overlap
from multikv_conformance.verdict.finding import AnyCase, Inapplicable, Mismatch, Notes, mismatch
from multikv_contract import (
    LEVELS,
    Case,
    Expect,
    Level,
    Plan,
    Unsupported,
)
from multikv_reference.ranks import each_stage


def levels_of(case: AnyCase) -> list[Level]:
    """The levels that a golden case names, or without `expect` all that it has inputs for."""
    if not isinstance(case, Case):
        return ["forward"]
    if case.expect is None:
        return list(
            LEVELS[: 3 if case.workload else 2 if not case.events else 5 if case.miniature else 4]
        )
    named = {"plan" if key in ("error", "waste_at_most") else key for key in case.expect}
    named |= {"allocate"} if case.workload else set()
    return [level for level in LEVELS if level in named]


@dataclass(frozen=True)
class Trial(Planned):
    """Expected values are the case's own; or else the reference's, if the judge is `exact`.

    The invariants judge where there are none. `run` raises `Unsupported` for a skip.
    """

    def run(self, level: Level) -> Notes:
        if level not in self.candidate.levels:
            raise Unsupported(f"the backend does not implement the level {level}")
        with self.judging(level):
            if level == "plan":
                self._judge_plan()
            elif level == "index":
                self._judge_index()
            else:
                from multikv_conformance.runner.replay import replay

                if level == "forward":
                    self.require_own_part()
                replay(self, level)
        return self.notes

    def require_own_part(self) -> None:
        """A model that ran on the reference alone would say nothing of the backend."""
        if self.candidate.serves_models:
            return
        if "plan" not in self.candidate.levels:
            raise Inapplicable("no answer of the backend's takes part in a model")
        if self.reference_answer is not None:  # the model runs on it, so it must be the backend's
            replace(self, case=replace(self.case, source=None, expect=None)).run("plan")

    def failure_of(self, case: Case, level: Level) -> Mismatch | None:
        """How another case fails at this level, on the same candidate."""
        try:
            with suppress(Unsupported):
                Trial(case, self.candidate, self.judge).run(level)
        except Mismatch as failure:
            return failure if failure.finding.level == level else None
        return None

    def _judge_plan(self) -> None:
        case, answer, reference = self.case, self.answer, self.reference_answer
        if case.expect is not None:
            compare_plan(case, case.expect, answer)
            if "waste_at_most" in case.expect and isinstance(answer, Plan):
                check_plan(case.topology, case.options, answer)
                self._check_waste(answer, case.expect["waste_at_most"])
        elif reference is None:
            if case.options.pipeline:
                stages = [replace(case, options=each) for each in each_stage(case.options)]
                check_stages([plan_or_refusal(self.candidate.backend, each) for each in stages])
            self._skip_overlap(self.packed)  # getting it applies the invariants
        else:
            expect = cast(dict[str, Any], plan_answer(reference))
            whole = {"plan": with_absent_fields(expect["plan"])} if "plan" in expect else expect
            with self._expecting(cast(Expect, expect)):
                compare_plan(case, cast(Expect, whole), answer)
            if isinstance(answer, Plan):
                check_plan(
                    case.topology, case.options, answer, overlap=not prescribes_overlap(case)
                )
                self._skip_overlap(answer)

    def _skip_overlap(self, plan: Plan) -> None:
        """Pages that overlap are no pass, even where the policy's own rule asks for them."""
        if prescribes_overlap(self.case):
            try:
                check_plan(self.case.topology, self.case.options, plan)
            except Mismatch as failure:
                if known := self.candidate.known_failure(self.case, failure.finding):
                    raise Unsupported(known) from None
                raise Inapplicable("the policy's own rule overlaps these pages") from None

    def _check_waste(self, plan: Plan, most: float) -> None:
        got = waste(self.case.topology, self.case.options, plan)
        if got > most:
            rule = "Waste is the memory that one request takes over what its caches need."
            raise mismatch("plan", "pool", "waste", f"at most {most}", f"{got:.6f}", rule)

    def _judge_index(self) -> None:
        topology, expect = self.case.topology, self.case.expect or {}
        index = self.candidate.backend.index(topology, self.packed)
        reference = REFERENCE.index(topology, self.packed)
        expected = expect.get("index") or index_answer(reference)
        with self._expecting({"index": expected}):
            compare_index(expected, index)
            check_accessors(topology, index, reference)

    @contextmanager
    def _expecting(self, expect: Expect) -> Iterator[None]:
        """A failure's case then carries the values that it was judged by."""
        try:
            yield
        except Mismatch as failure:
            if self.case.expect is None and self.reference_answer is not None:
                failure.case = replace(self.case, source="reference", expect=expect)
            raise
