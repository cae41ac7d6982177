"""The difference between two plans, by meaning."""

from collections.abc import Iterator, Mapping
from typing import Any

PlanJson = Mapping[str, Any]


def plan_changes(before: PlanJson, after: PlanJson) -> list[str]:
    """What `after` changes, the most telling first. A key that `before` lacks is not compared.

    >>> before = {"groups": [{"caches": ["a", "b"]}], "num_blocks": 9}
    >>> plan_changes(before, {"groups": [{"caches": ["a"]}, {"caches": ["b"]}], "num_blocks": 18})
    ['groups: 1 became 2', 'cache b moved from group 0 to 1', 'num_blocks: 9 became 18']
    """
    changes = list(_group_changes(before["groups"], after["groups"])) if "groups" in before else []
    changes += _field_changes("", before, after, skip=("groups", "pages"))
    for name, page in before.get("pages", {}).items():
        if name in after["pages"]:
            changes += _field_changes(f"cache {name}: ", page, after["pages"][name])
    return changes


def _group_changes(before: list[PlanJson], after: list[PlanJson]) -> Iterator[str]:
    if len(before) != len(after):
        yield f"groups: {len(before)} became {len(after)}"
    old, new = (
        {name: number for number, group in enumerate(groups) for name in group.get("caches", ())}
        for groups in (before, after)
    )
    for name, home in old.items():
        if name not in new:
            yield f"cache {name} left group {home}, and is in none"
        elif new[name] != home:
            yield f"cache {name} moved from group {home} to {new[name]}"
    if all("caches" in group for group in before):
        yield from (f"cache {name} is new in group {new[name]}" for name in new if name not in old)
    for number, (was, now) in enumerate(zip(before, after, strict=False)):
        members = was.get("caches", now["caches"])
        if members != now["caches"] and sorted(members) == sorted(now["caches"]):
            yield f"group {number} has its caches in another order"
        yield from _field_changes(f"group {number}: ", was, now, skip=("caches",))


def _field_changes(
    prefix: str, before: PlanJson, after: PlanJson, skip: tuple[str, ...] = ()
) -> Iterator[str]:
    for field, value in before.items():
        if field not in skip and after.get(field) != value:
            old, new = ("none" if each is None else each for each in (value, after.get(field)))
            yield f"{prefix}{field}: {old} became {new}"
