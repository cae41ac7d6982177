"""Recording a case's expected values from the reference and, for logits, from transformers."""

import math
from dataclasses import replace
from typing import cast

from multikv_conformance.answers import index_answer, plan_answer
from multikv_conformance.backends.candidate import REFERENCE, THE_REFERENCE
from multikv_conformance.bounds import check_integers, require_bounded
from multikv_conformance.measures import plan_or_refusal, waste
from multikv_conformance.runner.trial import Trial, levels_of
from multikv_conformance.verdict.finding import differences
from multikv_contract import Case, Expect, Level, Plan, PlanRefused, Unsupported
from multikv_contract.errors import MissingPackage

SOURCE = "reference"
_GOLDEN_LOGITS = 8
_ROUNDING = 2.5e-5


def recorded(case: Case) -> Case:
    """The case with whole values for the levels that it names, or has inputs for."""
    plain = replace(case, source=SOURCE, expect=None)
    levels = levels_of(plain if "error" in (case.expect or {}) else case)
    try:
        answer = plan_or_refusal(REFERENCE, case)
    except Unsupported:
        if case.options.policy != "optimal":
            raise
        return replace(plain, expect=_waste_bound(case))
    if isinstance(answer, PlanRefused):
        return replace(plain, expect=plan_answer(answer))
    check_integers(answer)
    values = {}
    for level in (each for each in levels if each != "allocate" or not case.workload):
        try:
            with Trial(plain, THE_REFERENCE).judging(level):
                require_bounded(plain, answer, level)
                values[level] = _values(plain, answer, level)
        except Unsupported as skip:  # a real model's store, for one
            if level in (case.expect or {}) or isinstance(skip, MissingPackage):
                raise
    expect, old = cast(Expect, values), case.expect or {}
    if "forward" in old and "forward" in expect and _agree(old["forward"], expect["forward"]):
        expect["forward"] = old["forward"]
    return replace(plain, expect=expect or None)


def _waste_bound(case: Case) -> Expect:
    """Beyond the reference's size, `optimal` is pinned by a bound that the user set or we find.

    A bound that exists is never moved: no search may loosen the figure that it is judged by.
    """
    if case.expect and "waste_at_most" in case.expect:
        return {"waste_at_most": case.expect["waste_at_most"]}
    plan = plan_or_refusal(REFERENCE, replace(case, options=replace(case.options, policy="vllm")))
    if isinstance(plan, PlanRefused) or len(plan.groups) > (case.options.max_groups or math.inf):
        raise Unsupported("the reference has no bound on this case's waste; set waste_at_most")
    return {"waste_at_most": math.ceil(waste(case.topology, case.options, plan) * 1e4) / 1e4}


def _values(case: Case, plan: Plan, level: Level) -> object:
    if level == "plan":
        return plan_answer(plan)["plan"]
    if level == "index":
        return index_answer(REFERENCE.index(case.topology, plan))

    from multikv_conformance.runner import replay
    from multikv_conformance.trace.driver import Driver

    if level == "allocate":
        driver = Driver(plan, REFERENCE.allocator(plan, case.options))
        return [driver.apply(event).outcome for event in case.events]
    if level == "store":
        return replay.store_checksums(Trial(case, THE_REFERENCE))
    oracle = replay.oracle_for(case, plan)
    logits = [
        [
            oracle.outputs(tokens, len(tokens) - 1)[-1][0, :_GOLDEN_LOGITS].tolist()
            for tokens in event
        ]
        for event in replay.stepped_sequences(case, plan)
    ]
    return [[[round(logit, 5) for logit in row] for row in event] for event in logits]


def _agree(old: list[list[list[float]]], new: list[list[list[float]]]) -> bool:
    """Another processor rounds differently, which is no reason to rewrite a file."""
    return all(
        isinstance(was, float) and isinstance(now, float) and abs(was - now) <= _ROUNDING
        for _, was, now in differences(old, new)
    )
