"""A trial: one case and one candidate, judged level by level."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, cast

from multikv_conformance.answers import index_answer, plan_answer
from multikv_conformance.backends.candidate import REFERENCE, Candidate
from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_conformance.cases.corners import is_corner
from multikv_conformance.judges.index import check_accessors, compare_index
from multikv_conformance.judges.invariants import check_plan
from multikv_conformance.judges.overlap import first_overlap
from multikv_conformance.judges.plan import compare_plan, with_absent_fields
from multikv_conformance.measures import plan_or_refusal, waste
from multikv_conformance.verdict.finding import Finding, Mismatch, Notes, mismatch
from multikv_contract import (
    LEVELS,
    Case,
    Expect,
    Level,
    MultikvError,
    Plan,
    PlanRefused,
    Unsupported,
)
from multikv_reference.sizes import page_bytes

Judge = Literal["exact", "invariants"]
_FRAMES = 4


def prescribes_overlap(case: Case) -> bool:
    """Under `layer`, equal pages with unequal strides overlap by the rule itself."""
    if case.options.layout != "layer" or len({c.stride_align for c in case.topology.caches}) == 1:
        return False
    try:
        return first_overlap(REFERENCE.plan(case.topology, case.options)) is not None
    except PlanRefused:
        return False
    except Unsupported:  # beyond the reference's size, `optimal` may group them in any way
        sizes = {page_bytes(cache) for cache in case.topology.caches}
        return case.options.policy == "optimal" and len(sizes) == 1


def levels_of(case: Case) -> list[Level]:
    """The levels that a golden case names, or without `expect` all that it has inputs for."""
    if case.expect is None:
        return list(
            LEVELS[: 3 if case.workload else 2 if not case.events else 5 if case.miniature else 4]
        )
    named = {"plan" if key in ("error", "waste_at_most") else key for key in case.expect}
    named |= {"allocate"} if case.workload else set()
    return [level for level in LEVELS if level in named]


@dataclass(frozen=True)
class Trial:
    """Expected values are the case's own; or else the reference's, if the judge is `exact`.

    The invariants judge where there are none. `run` raises `Unsupported` for a skip.
    """

    case: Case
    candidate: Candidate
    judge: Judge = "exact"
    given_plan: Plan | None = None
    notes: Notes = field(default_factory=Notes, compare=False)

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

                replay(self, level)
        return self.notes

    def failure_of(self, case: Case, level: Level) -> Mismatch | None:
        """How another case fails at this level, on the same candidate."""
        try:
            with suppress(Unsupported):
                Trial(case, self.candidate, self.judge).run(level)
        except Mismatch as failure:
            return failure if failure.finding.level == level else None
        return None

    @contextmanager
    def judging(self, level: Level) -> Iterator[None]:
        """Gives a failure its case, and makes a failure of whatever else a backend raises.

        One that the backend knows of is a skip.
        """
        try:
            yield
        except Unsupported:
            raise
        except Exception as error:
            failure = error if isinstance(error, Mismatch) else Mismatch(_crash(level, error))
            failure.case = failure.case or self.case
            if known := self.candidate.known_failure(failure.case, failure.finding):
                raise Unsupported(known) from error
            if failure is error:
                raise
            raise failure from error

    @cached_property
    def reference_answer(self) -> Plan | PlanRefused | None:
        """None where the reference's plan is not the one right answer."""
        if self.judge == "exact" and not (self.candidate.is_engine and is_corner(self.case)):
            with suppress(Unsupported):
                return plan_or_refusal(REFERENCE, self.case)
        return None

    @cached_property
    def answer(self) -> Plan | PlanRefused:
        """The candidate's own."""
        self.candidate.require(self.case.options)
        return plan_or_refusal(self.candidate.backend, self.case)

    def usable_answer(self) -> Plan | PlanRefused:
        """The candidate's answer, for showing to people: a plan that can be explained."""
        with self.judging("plan"):
            if isinstance(self.answer, Plan):
                check_plan(self.case.topology, self.case.options, self.answer, overlap=False)
            return self.answer

    @cached_property
    def plan(self) -> Plan:
        """The plan that the later levels run on."""
        if self.given_plan is not None:
            return self.given_plan
        self.candidate.require(self.case.options)
        plan = self.reference_answer or self.answer
        if isinstance(plan, PlanRefused):
            raise Unsupported(f"the plan is refused with {plan.code}")
        if self.reference_answer is None:
            overlap = self.judge != "exact" or not prescribes_overlap(self.case)
            check_plan(self.case.topology, self.case.options, plan, overlap=overlap)
        return plan

    def _judge_plan(self) -> None:
        case, answer, reference = self.case, self.answer, self.reference_answer
        if case.expect is not None:
            compare_plan(case, case.expect, answer)
            if "waste_at_most" in case.expect and isinstance(answer, Plan):
                check_plan(case.topology, case.options, answer)
                self._check_waste(answer, case.expect["waste_at_most"])
        elif reference is None:
            self.plan  # noqa: B018 - getting it applies the invariants
        else:
            expect = cast(dict[str, Any], plan_answer(reference))
            whole = {"plan": with_absent_fields(expect["plan"])} if "plan" in expect else expect
            with self._expecting(cast(Expect, expect)):
                compare_plan(case, cast(Expect, whole), answer)
            if isinstance(answer, Plan):
                check_plan(
                    case.topology, case.options, answer, overlap=not prescribes_overlap(case)
                )

    def _check_waste(self, plan: Plan, most: float) -> None:
        got = waste(self.case.topology, self.case.options, plan)
        if got > most:
            rule = "Waste is the memory that one request takes over what its caches need."
            raise mismatch("plan", "pool", "waste", f"at most {most}", f"{got:.6f}", rule)

    def _judge_index(self) -> None:
        topology, expect = self.case.topology, self.case.expect or {}
        index = self.candidate.backend.index(topology, self.plan)
        reference = REFERENCE.index(topology, self.plan)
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


def _crash(level: Level, error: Exception) -> Finding:
    if isinstance(error, ProtocolError):
        return Finding(level, error.subject, error.difference, error.rule, error.log)
    rule = "A backend answers valid input, or says that it is unsupported."
    if isinstance(error, MultikvError):
        first, *rest = str(error).splitlines() or [""]
        return Finding(level, "error", f"{error.code}: {first}", rule, tuple(rest))
    frames = traceback.extract_tb(error.__traceback__)[: -_FRAMES - 1 : -1]
    places = [f"called by {frame.name}, {frame.filename}:{frame.lineno}" for frame in frames]
    places[0] = places[0].replace("called by", "raised in", 1)
    words = f"{type(error).__name__}: {str(error) or frames[0].line}"
    return Finding(
        level,
        "error",
        words,
        rule,
        (*places, *getattr(error, "__notes__", ())),
        "progress" * (level == "allocate"),
    )
