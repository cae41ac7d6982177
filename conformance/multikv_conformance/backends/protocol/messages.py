"""The contract's values as the parts of a message, and back."""

from collections.abc import Collection, Sequence
from typing import Any, get_args

from multikv_conformance.backends.protocol.fields import Field
from multikv_contract import (
    Copy,
    GroupId,
    Location,
    PagedSlot,
    Payload,
    RecurrentSlot,
    Step,
    Table,
    Topology,
)
from multikv_contract.formats import to_json
from multikv_contract.limits import MAX_BLOCK_ID, MAX_TABLE_CELLS


def in_full(value: object) -> Any:
    """A record as JSON, with its defaults filled in."""
    return to_json(value, defaults=True)


def topology_json(topology: Topology, features: Collection[str]) -> dict[str, Any]:
    fields: dict[str, Any] = in_full(topology)
    if "borrows" not in features or not topology.borrows:
        del fields["borrows"]
    return fields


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
    } | ({"padding": step.padding} if step.padding else {})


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
