"""Plans that are valid, and cost more than they had to or depart from their policy."""

from collections.abc import Iterator
from dataclasses import replace

from multikv_conformance.backends.candidate import REFERENCE
from multikv_conformance.judges.changes import plan_changes
from multikv_conformance.measures import plan_or_refusal, request_bytes, waste
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.finding import mismatch
from multikv_conformance.verdict.words import listed
from multikv_contract import Expect, Plan
from multikv_contract.formats import to_json

_MOST_CHANGES = 4
_MORE_MEMORY, _MORE_GROUPS = 1.25, 2


def check_search(trial: Trial) -> None:
    """Beyond the reference's size, `optimal` keeps to `max_groups` and is no worse than `vllm`."""
    case, options = trial.case, trial.case.options
    if trial.judge != "exact" or options.policy != "optimal" or trial.reference_answer is not None:
        return
    most = options.max_groups or len(case.topology.caches)
    with trial.judging("plan"):
        if isinstance(trial.answer, Plan) and len(trial.answer.groups) > most:
            rule = "The policy optimal makes at most max_groups groups."
            raise mismatch(
                "plan", "pool", "groups", f"at most {most}", len(trial.answer.groups), rule
            )
    usual = plan_or_refusal(REFERENCE, replace(case, options=replace(options, policy="vllm")))
    if options.layout == "block" and isinstance(usual, Plan) and len(usual.groups) <= most:
        bound: Expect = {"waste_at_most": waste(case.topology, options, usual)}
        if bound["waste_at_most"] >= 1:  # larger blocks can pad less than the declared ones
            replace(trial, case=replace(case, source="reference", expect=bound)).run("plan")


def needless_cost(trial: Trial) -> Iterator[str]:
    """A valid plan that takes far more memory, or far more block tables, than it had to.

    The measure is the plan of its policy, and for `own` that of `vllm`, or else of `published`.
    """
    case, plan = trial.case, trial.answer
    for policy in ("vllm", "published") if case.options.policy == "own" else (case.options.policy,):
        if policy == "published" and case.topology.groups is None:
            continue
        named = replace(case, options=replace(case.options, policy=policy))
        usual = replace(trial, case=named, judge="exact").reference_answer
        if isinstance(plan, Plan) and isinstance(usual, Plan):
            memory = request_bytes(plan) / request_bytes(usual)
            if memory > _MORE_MEMORY or len(plan.groups) > _MORE_GROUPS * len(usual.groups):
                ours, theirs = (
                    f"waste {waste(case.topology, case.options, p):.2f} in {len(p.groups)} groups"
                    for p in (plan, usual)
                )
                subject = f"{case.topology.name} under {case.options.layout}"
                yield f"a costly plan: {subject} has {ours}, where {policy} has {theirs}"
            return


def departures(trial: Trial) -> Iterator[str]:
    """How a plan that only the invariants judged differs from its policy's."""
    expected = replace(trial, judge="exact").reference_answer if trial.judge != "exact" else None
    if isinstance(expected, Plan) and trial.answer != expected:
        shown = listed(plan_changes(to_json(expected), to_json(trial.answer)), _MOST_CHANGES)
        name, options = trial.case.topology.name, trial.case.options
        yield f"{name} under {options.policy} and {options.layout}: {'; '.join(shown)}"
