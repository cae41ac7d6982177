"""What is worth telling about a check that passed. A report prints counts that begin `note: `."""

from collections.abc import Iterator
from dataclasses import replace

from multikv_conformance.judges.changes import plan_changes
from multikv_conformance.judges.trial import Trial
from multikv_conformance.reports.text import listed
from multikv_contract import Plan
from multikv_contract.formats import to_json

_MOST_CHANGES = 4


def departures(trial: Trial) -> Iterator[str]:
    """How a plan that only the invariants judged differs from its policy's."""
    expected = replace(trial, judge="exact").reference_answer if trial.judge != "exact" else None
    if isinstance(expected, Plan) and trial.answer != expected:
        shown = listed(plan_changes(to_json(expected), to_json(trial.answer)), _MOST_CHANGES)
        name, options = trial.case.topology.name, trial.case.options
        yield f"note: {name} under {options.policy} and {options.layout}: {'; '.join(shown)}"
