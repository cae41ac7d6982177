"""The index level: the counts, the entries, and every accessor."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from multikv_conformance.answers import COUNTS, index_answer
from multikv_conformance.verdict.finding import differences, mismatch
from multikv_contract import (
    FlatIndex,
    GroupId,
    Index,
    MultikvError,
    PagedSlot,
    RecurrentSlot,
    Step,
    Topology,
)
from multikv_contract.case import ExpectedEntry, ExpectedIndex

_FIELDS = {
    "name": "entries stand in group order, then in each group's own order, one for each cache",
    "group": "an entry's group is the one that holds its cache in the plan",
    "layer": "an entry has its cache's layer",
    "payload": "a state is recurrent, and every other cache is paged",
}
_SLOTS = {
    "paged": "a paged slot counts only paged caches",
    "recurrent": "a recurrent slot counts only states, by ascending layer",
}


def compare_index(expected: ExpectedIndex, index: Index) -> None:
    """Compares the keys that `expected` names, and says what a wrong number is instead."""
    given = cast(dict[str, Any], index_answer(index))
    _compare_names(expected.get("entries", []), given["entries"])
    for path, wanted, got in differences(expected, given):
        if path[0] != "entries":
            # A wrong count most often equals its closest relative, so those are tried first.
            others = sorted(COUNTS, key=lambda name: ("groups" in name) != ("groups" in str(path)))
            shapes = {name: given[name] for name in others if name != path[0]}
            rule = _diagnose(got, shapes, COUNTS[str(path[0])])
            raise mismatch("index", "counts", str(path[0]), wanted, got, rule)
        flat = int(path[1])
        if len(path) == 2:
            rule = _diagnose(None, {}, _FIELDS["name"])
            raise mismatch("index", f"flat index {flat}", "entry", wanted, got, rule)
        entry, field = given["entries"][flat] | expected["entries"][flat], str(path[2])
        shapes = _positions(given["entries"], flat, field)
        rule = _diagnose(got, shapes, _FIELDS.get(field) or _SLOTS[entry["payload"]])
        raise mismatch("index", entry["name"], field, wanted, got, rule)


def _compare_names(expected: list[ExpectedEntry], given: list[dict[str, Any]]) -> None:
    """An entry too many or too few would otherwise show only as a wrong count."""
    wanted, names = [entry.get("name", "") for entry in expected], {e["name"] for e in given}
    if wanted and all(wanted):
        rule = "Each cache has one entry. A name that borrows has none, and leads to its owner's."
        for name in sorted(names.symmetric_difference(wanted)):
            raise mismatch("index", name, "entries", int(name in wanted), int(name in names), rule)


def _positions(entries: list[dict[str, Any]], flat: int, field: str) -> dict[str, int]:
    """An entry's other numbers: first those that `field` equals in most entries of its payload."""
    in_group, sizes = [], Counter[int]()
    for entry in entries:
        in_group.append(sizes[entry["group"]])
        sizes[entry["group"]] += 1

    def numbers(at: int) -> dict[str, int]:
        entry = entries[at]
        found = {"flat index": at, "layer number": entry["layer"], "group id": entry["group"]}
        return found | {"place in its group": in_group[at]}

    alike = [at for at, e in enumerate(entries) if e["payload"] == entries[flat]["payload"]]
    fits = Counter(
        what for at in alike for what, value in numbers(at).items() if value == entries[at][field]
    )
    return {
        f"this cache's {what}": numbers(flat)[what]
        for what, _ in fits.most_common()
        if not what.startswith(field)
    }


def check_accessors(topology: Topology, index: Index, reference: Index) -> None:
    """Asks both indexes every question, wrong ones too, before a step and after one."""
    import numpy as np

    size, groups = reference.size, reference.num_published_groups
    questions: dict[str, tuple[str, Callable[[Index], object]]] = {}

    def ask(subject: str, method: str, argument: object) -> None:
        questions[f"{method}({argument!r})"] = subject, lambda at: getattr(at, method)(argument)

    for name in [*(cache.name for cache in topology.caches), *topology.borrows, "no such cache"]:
        ask(name, "find", name)
        ask(name, "resolve", name)
    for flat in range(-1, size + 1):
        ask(f"flat index {flat}", "payload_at", FlatIndex(flat))
    for group in range(-1, groups + 1):
        ask(f"group {group}", "block_table_for_group", GroupId(group))
    for wrong in (PagedSlot(0), RecurrentSlot(0), 0):
        ask("index types", "payload_at", wrong)
        ask("index types", "block_table_for_group", wrong)
    for name in ("first_name", "num_group_block_tables"):
        questions[name] = "counts", partial(lambda name, at: getattr(at, name), name)

    rule = "A name leads to its own cache or the one it borrows, and a group id to its own table."
    tables = [np.full((1, 2), group + 1, np.int32) for group in range(groups)]
    for step in (None, Step([0], [1], tables, [np.zeros(1, np.int64)] * groups, [])):
        if step is not None:
            index.attach(step)
            reference.attach(step)
        for field, (subject, question) in questions.items():
            expected, got = _answer(question, reference), _answer(question, index)
            if expected != got:
                shape = _another_cache(reference, expected, got)
                raise mismatch("index", subject, field, expected, got, shape + rule)


def _another_cache(reference: Index, expected: object, got: object) -> str:
    entries, places = reference.entries, range(reference.size)
    if isinstance(expected, FlatIndex) and isinstance(got, FlatIndex) and got.value in places:
        own, other = entries[expected.value], entries[got.value]
        sibling = ", another cache of the same layer" * (own.layer == other.layer)
        return f"{got} is {other.name}{sibling}. "
    return ""


def _answer(question: Callable[[Index], object], index: Index) -> object:
    try:
        answer = question(index)
    except MultikvError as error:
        return f"the error {error.code}"
    return answer.tolist() if hasattr(answer, "tolist") else answer


def _diagnose(got: object, shapes: dict[str, int], rule: str) -> str:
    for name, value in shapes.items():
        if value == got:
            return f"{got} is {name}; {rule}."
    return f"The rule: {rule}."
