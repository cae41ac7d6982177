"""Plans that are valid, and cost more than they had to or depart from their policy."""

from dataclasses import replace

from multikv_conformance.backends.candidate import REFERENCE
from multikv_conformance.judges.changes import plan_changes
from multikv_conformance.measures import plan_or_refusal, waste
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.finding import Notes, mismatch
from multikv_conformance.verdict.words import listed
from multikv_contract import Expect, Plan
from multikv_contract.formats import to_json

_MOST_CHANGES = 4
_MORE_GROUPS = 2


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


def measure_plan(trial: Trial, notes: Notes) -> None:
    """A plan that only the invariants judged, against the reference's of the same case."""
    if trial.reference_answer is not None:
        return
    case, plan, usual = trial.case, trial.answer, trial.usual_answer
    if not (isinstance(plan, Plan) and isinstance(usual, Plan)):
        return
    subject = f"on {case.topology.name} under {case.options.policy} and {case.options.layout}"
    notes.measure("capacity", subject, plan.capacity_tokens, usual.capacity_tokens)
    if len(plan.groups) > _MORE_GROUPS * len(usual.groups):
        groups = f"{len(plan.groups)} groups {subject}"
        notes.warnings.append(
            f"a costly plan: {groups}, where the reference has {len(usual.groups)}"
        )
    if case.options.policy != "own" and plan != usual:
        shown = listed(plan_changes(to_json(usual), to_json(plan)), _MOST_CHANGES)
        notes.departures.append(f"{subject.removeprefix('on ')}: {'; '.join(shown)}")
