"""A backend's answers, as a golden file states them."""

from typing import cast

from multikv_contract import Expect, Index, Plan, PlanRefused
from multikv_contract.case import ExpectedIndex
from multikv_contract.formats import to_json

COUNTS = {
    "size": "size counts the caches of both payloads",
    "num_groups": "num_groups counts the group ids of every cache, states included",
    "num_published_groups": "num_published_groups counts the groups of the plan",
    "num_paged_groups": "num_paged_groups counts the group ids of the paged caches only",
    "num_paged": "num_paged counts the paged caches",
    "num_recurrent": "num_recurrent counts the states",
}


def plan_answer(answer: Plan | PlanRefused) -> Expect:
    """A plan or a refusal, as a golden file states it."""
    found = {"plan": to_json(answer)} if isinstance(answer, Plan) else {"error": answer.code}
    return cast(Expect, found)


def index_answer(index: Index) -> ExpectedIndex:
    """An index, as a golden file states it."""
    entries = [
        {
            "name": entry.name,
            "group": entry.group.value,
            "layer": entry.layer,
            "payload": entry.payload,
            "slot": entry.slot.value,
        }
        for entry in index.entries
    ]
    return cast(
        ExpectedIndex, {name: getattr(index, name) for name in COUNTS} | {"entries": entries}
    )
