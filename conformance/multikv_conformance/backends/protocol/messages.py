"""The contract's values as the parts of a message, and back."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, get_args

from multikv_conformance.backends.protocol.fields import Field
from multikv_contract import (
    Copy,
    Group,
    GroupId,
    GroupKeep,
    Location,
    Page,
    PagedSlot,
    Payload,
    Plan,
    RecurrentSlot,
    Step,
    Table,
    Topology,
)
from multikv_contract.limits import MAX_BLOCK_ID, MAX_TABLE_CELLS


def in_full(value: object) -> Any:
    """A record as JSON, with its defaults filled in and its fields of no value left out.

    >>> from multikv_contract import Chunk
    >>> in_full(Chunk("a", (7, 8)))
    {'request': 'a', 'tokens': [7, 8], 'drafts': 0}
    """
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: in_full(item) for key, item in value.items() if item is not None}
    if isinstance(value, (list, tuple)):
        return [in_full(item) for item in value]
    return value


def topology_json(topology: Topology, features: Collection[str]) -> dict[str, Any]:
    fields: dict[str, Any] = in_full(topology)
    if "borrows" not in features or not topology.borrows:
        del fields["borrows"]
    return fields


def read_plan(plan: Field) -> Plan:
    plan = plan.about("pool")
    groups = [_group(group.about(f"group {n}")) for n, group in enumerate(plan["groups"].items())]
    return Plan(
        groups=tuple(groups),
        block_bytes=plan["block_bytes"].count_or_none(),
        num_blocks=plan["num_blocks"].count_or_none(),
        capacity_tokens=plan["capacity_tokens"].count(),
        pages={name: _page(plan["pages"][name].about(name)) for name in plan["pages"].names()},
    )


def _group(group: Field) -> Group:
    keeps: tuple[GroupKeep, ...] = get_args(GroupKeep)
    return Group(
        caches=group["caches"].texts(),
        keep=group["keep"].one_of(keeps),
        span=group["span"].count_or_none(1),
        block_tokens=group["block_tokens"].count(1),
        blocks_per_request=group["blocks_per_request"].count(),
        block_bytes=group["block_bytes"].count_or_none(),
        num_blocks=group["num_blocks"].count_or_none(),
    )


def _page(page: Field) -> Page:
    return Page(**{name: page[name].count() for name in ("offset", "stride", "bytes")})


def location_json(location: Location) -> dict[str, Any]:
    """A slot of the wrong type raises here, since JSON cannot show its type."""
    slot = location.paged if location.payload == "paged" else location.recurrent
    return {"payload": location.payload, "slot": slot.value}


def read_location(location: Field) -> Location:
    payloads: tuple[Payload, ...] = get_args(Payload)
    payload, slot = location["payload"].one_of(payloads), location["slot"].count()
    return Location(payload, PagedSlot(slot) if payload == "paged" else RecurrentSlot(slot))


def step_json(step: Step) -> dict[str, Any]:
    return {
        "starts": [int(start) for start in step.starts],
        "ends": [int(end) for end in step.ends],
        "tables": tables_json(step.tables),
        "slots": [slots.tolist() for slots in step.slots],
        "copies": [[copy.group.value, int(copy.source), int(copy.target)] for copy in step.copies],
    }


def read_step(step: Field) -> Step:
    import numpy as np

    return Step(
        step["starts"].counts(),
        step["ends"].counts(),
        read_tables(step["tables"]),
        [np.array(slots.counts(), np.int64) for slots in step["slots"].items()],
        [_copy(copy) for copy in step["copies"].items()],
    )


def tables_json(tables: Sequence[Table]) -> list[Any]:
    return [table.tolist() for table in tables]


def read_tables(tables: Field) -> list[Table]:
    read, room = [], MAX_TABLE_CELLS
    for table in tables.items():
        read.append(read_table(table, room))
        room -= read[-1].size
    return read


def read_table(table: Field, most_cells: int = MAX_TABLE_CELLS) -> Table:
    """Short rows are padded with 0."""
    import numpy as np

    rows = [row.counts(MAX_BLOCK_ID) for row in table.items()]
    columns = max(map(len, rows), default=0)
    if len(rows) * columns > most_cells:
        raise table.wrong(f"a table of at most {most_cells:,} cells once it is padded")
    padded = np.zeros((len(rows), columns), np.int32)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = row
    return padded


def _copy(copy: Field) -> Copy:
    if len(copy.counts()) != 3:
        raise copy.wrong("[group, source, target]")
    group, source, target = copy.counts()
    return Copy(GroupId(group), source, target)
