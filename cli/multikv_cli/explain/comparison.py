"""Two plans side by side."""

from collections.abc import Mapping
from dataclasses import dataclass

from multikv_conformance.judges.changes import plan_changes
from multikv_conformance.judges.plan import with_absent_fields
from multikv_conformance.measures import waste
from multikv_conformance.reports.terminal import columns
from multikv_contract import Case, Plan
from multikv_contract.formats import to_json


@dataclass(frozen=True)
class Side:
    """A case and its plan, or the code of its refusal. A recorded refusal has no `reason`."""

    case: Case
    answer: Plan | str
    reason: str = ""

    def figures(self) -> list[str]:
        if isinstance(self.answer, str):
            return [self.answer, "-", "-"]
        wasted = waste(self.case.topology, self.case.options, self.answer)
        return [str(len(self.answer.groups)), f"{self.answer.capacity_tokens:,}", f"{wasted:,.3f}"]


def both_refused(before: Side, after: Side) -> list[str]:
    """A line for each refusal, if neither side has a plan."""
    if isinstance(before.answer, Plan) or isinstance(after.answer, Plan):
        return []
    return [
        f"  {which}: {side.answer}: {side.reason or 'as the file records'}"
        for which, side in (("first", before), ("second", after))
    ]


def side_changes(before: Side, after: Side) -> list[str]:
    if before.answer == after.answer:
        return []
    if isinstance(before.answer, str) or isinstance(after.answer, str):
        old, new = (s.answer if isinstance(s.answer, str) else "a plan" for s in (before, after))
        return [f"{old} became {new}"]
    changes = plan_changes(with_absent_fields(to_json(before.answer)), to_json(after.answer))
    old, new = before.figures()[-1], after.figures()[-1]
    return [*([f"waste: {old} became {new}"] if old != new else []), *changes]


def comparison_table(sides: Mapping[str, tuple[Side, Side]]) -> str:
    rows: list[list[object]] = [["model", "groups", "capacity in tokens", "waste", "changes"]]
    for name, (before, after) in sides.items():
        pairs = zip(before.figures(), after.figures(), strict=True)
        figures = [old if old == new else f"{old} → {new}" for old, new in pairs]
        changes = (
            "both refused" if both_refused(before, after) else len(side_changes(before, after))
        )
        rows.append([name, *figures, changes])
    return columns(rows)
