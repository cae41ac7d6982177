"""A case on a candidate: the plan that it runs on, and what becomes of an exception."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Literal

from multikv_conformance.backends.candidate import REFERENCE, Candidate
from multikv_conformance.cases.corners import is_corner
from multikv_conformance.declared import with_state_slots
from multikv_conformance.judges.invariants import check_plan
from multikv_conformance.judges.overlap import first_overlap
from multikv_conformance.machine import naming_missing_packages
from multikv_conformance.measures import plan_or_refusal
from multikv_conformance.runner.crash import crash_finding
from multikv_conformance.verdict.finding import Inapplicable, Mismatch, Notes
from multikv_contract import (
    Case,
    Level,
    Options,
    Plan,
    PlanRefused,
    Policy,
    Topology,
    Unsupported,
)
from multikv_reference.sizes import page_bytes

Judge = Literal["exact", "invariants"]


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


def _reference_answer(case: Case) -> Plan | PlanRefused:
    """With pages of its own, or a backend that changed them would change what is expected."""
    answer = _planned_once(case.topology, case.options)
    return replace(answer, pages=dict(answer.pages)) if isinstance(answer, Plan) else answer


@lru_cache(maxsize=256)
def _planned_once(topology: Topology, options: Options) -> Plan | PlanRefused:
    return plan_or_refusal(REFERENCE, Case(topology=topology, options=options))


@dataclass(frozen=True)
class Planned:
    case: Case
    candidate: Candidate
    judge: Judge = "exact"
    given_plan: Plan | None = None
    notes: Notes = field(default_factory=Notes, compare=False)

    @contextmanager
    def judging(self, level: Level) -> Iterator[None]:
        """Gives a failure its case, and makes a failure of whatever else a backend raises.

        One that the backend knows of is a skip.
        """
        try:
            with naming_missing_packages():
                yield
        except Unsupported:
            raise
        except (Exception, SystemExit) as error:
            failure = (
                error if isinstance(error, Mismatch) else Mismatch(crash_finding(level, error))
            )
            case = failure.case = failure.case if isinstance(failure.case, Case) else self.case
            if known := self.candidate.known_failure(case, failure.finding):
                raise Unsupported(known) from error
            if failure is error:
                raise
            raise failure from error

    @cached_property
    def reference_answer(self) -> Plan | PlanRefused | None:
        """None where the reference's plan is not the one right answer."""
        if self.judge == "exact" and not is_corner(self.case):
            with suppress(Unsupported):
                return _reference_answer(self.case)
        return None

    @cached_property
    def usual_answer(self) -> Plan | PlanRefused | None:
        """The reference's under the case's policy; for `own`, under `vllm` or else `published`."""
        case, answer = self.case, None
        others: list[Policy] = ["vllm", "published"] if case.topology.groups else ["vllm"]
        for policy in others if case.options.policy == "own" else [case.options.policy]:
            if not isinstance(answer, Plan):
                with suppress(Unsupported):
                    named = replace(case, options=replace(case.options, policy=policy))
                    answer = _reference_answer(named)
        return answer

    @cached_property
    def answer(self) -> Plan | PlanRefused:
        """The candidate's own."""
        self.candidate.require(self.case.topology, self.case.options)
        return plan_or_refusal(self.candidate.backend, self.case)

    def usable_answer(self) -> Plan | PlanRefused:
        """The candidate's answer, for showing to people: a plan that can be explained."""
        with self.judging("plan"):
            if isinstance(self.answer, Plan):
                check_plan(self.case.topology, self.case.options, self.answer, overlap=False)
            return self.answer

    @cached_property
    def packed(self) -> Plan:
        """The plan that the index is asked about: the reference's, if it is the one right plan."""
        if self.given_plan is not None:
            return self.given_plan
        case = self.case
        self.candidate.require(case.topology, case.options)
        plan = self.reference_answer or self.answer
        if isinstance(plan, PlanRefused):
            if isinstance(self.usual_answer, Plan) and not is_corner(case):
                raise Unsupported(
                    f"the plan is refused with {plan.code}, and the reference has one"
                )
            raise Inapplicable(f"the plan is refused with {plan.code}")
        if self.reference_answer is None:
            overlap = self.judge != "exact" or not prescribes_overlap(case)
            check_plan(case.topology, case.options, plan, overlap=overlap)
        return plan

    @cached_property
    def plan(self) -> Plan:
        """The plan that events run on."""
        plan, limits = self.packed, self.candidate.limits
        if "equal_blocks" in limits and len({group.block_tokens for group in plan.groups}) > 1:
            raise Inapplicable("the policy makes the block sizes unequal")
        return with_state_slots(plan) if "state_slots" in limits else plan
