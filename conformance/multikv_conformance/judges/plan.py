"""The plan level: a backend's answer against the expected one."""

from dataclasses import replace
from typing import Any, cast

from multikv_conformance.judges.changes import plan_changes
from multikv_conformance.judges.finding import Mismatch, Path, differences, field_name, mismatch
from multikv_contract import Case, Expect, Plan, PlanRefused
from multikv_contract.formats import to_json
from multikv_reference.sizes import content_bytes, page_bytes

_RULES = {
    "caches": "The policy decides each group's caches, and their order.",
    "keep": "A group keeps what its caches keep, unless the policy promotes them.",
    "span": "A group of windows or chunks has their span, and no other group has one.",
    "block_tokens": "A group has its caches' block size, after any growth by the policy.",
    "blocks_per_request": "It is the most blocks that a request of max_len holds in this group.",
    "block_bytes": "A block is as wide as the widest group that it may belong to.",
    "num_blocks": "It is the blocks that fit in memory, block 0 included.",
    "capacity_tokens": "It is num_blocks over the sum of every group's need, times max_len.",
    "offset": "A page follows those before it in its group, caches of one shape together.",
    "stride": "The layout sets the stride, which includes all padding.",
    "bytes": "A page is the cache's content and padding; a state's does not grow with its block.",
}


def plan_answer(answer: Plan | PlanRefused) -> Expect:
    """A plan or a refusal, as a golden file states it."""
    found = {"plan": to_json(answer)} if isinstance(answer, Plan) else {"error": answer.code}
    return cast(Expect, found)


def compare_plan(case: Case, expect: Expect, answer: Plan | PlanRefused) -> None:
    """Compares the keys that `expect` names."""
    if isinstance(answer, PlanRefused) or "error" in expect:
        got = answer.code if isinstance(answer, PlanRefused) else "a plan"
        if got != expect.get("error"):
            rule = "Only pages that cannot be packed, or too little memory, refuse a plan."
            detail = f"{got} ({answer})" if isinstance(answer, PlanRefused) else got
            raise mismatch("plan", "refusal", "answer", expect.get("error", "a plan"), detail, rule)
        return
    expected, given = dict(expect.get("plan", {})), to_json(answer)
    for path, wanted, found in differences(expected, given):
        finding = _explain(case, path, wanted, found).finding
        raise Mismatch(replace(finding, changes=tuple(plan_changes(expected, given))))


def with_absent_fields(plan: dict[str, Any]) -> dict[str, Any]:
    """A whole plan, naming also the fields that it must not have."""
    pool = {"block_bytes": None, "num_blocks": None}
    groups = [group | ({"span": None} | pool | group) for group in plan["groups"]]
    return plan | (pool | plan) | {"groups": groups}


def _explain(case: Case, path: Path, expected: object, got: object) -> Mismatch:
    if path[0] == "groups" and len(path) == 2:
        return mismatch("plan", f"group {path[1]}", "group", expected, got, _RULES["caches"])
    if path[0] == "groups":
        rule = _RULES[str(path[2])]
        return mismatch("plan", f"group {path[1]}", field_name(path[2:]), expected, got, rule)
    if path[0] != "pages":
        return mismatch("plan", "pool", str(path[0]), expected, got, _RULES[str(path[0])])
    if len(path) == 2:
        return mismatch("plan", str(path[1]), "page", expected, got, "Every cache has a page.")
    cache = next(cache for cache in case.topology.caches if cache.name == path[1])
    shapes = {page_bytes(cache): "declared page", content_bytes(cache): "unpadded content"}
    known = (
        f"{got} is this cache's {shapes[got]}. " if isinstance(got, int) and got in shapes else ""
    )
    return mismatch("plan", cache.name, str(path[2]), expected, got, known + _RULES[str(path[2])])
