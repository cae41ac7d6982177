"""Whether a step that was sent to a store fits the store's plan."""

from multikv_conformance.measures import pools_of
from multikv_contract import BadInput, Plan, Step


def check_step(step: Step, plan: Plan) -> None:
    """Raises `BadInput` for a step that would lead a store outside its tables or its pool."""
    chunks, groups = len(step.starts), len(plan.groups)
    _require(chunks > 0, "starts", "a chunk or more", "none")
    _require(len(step.ends) == chunks, "ends", f"{chunks} items", len(step.ends))
    for number, (start, end) in enumerate(zip(step.starts, step.ends, strict=True)):
        _require(start < end, f"ends[{number}]", f"more than its start, {start}", end)
    _require(len(step.tables) == groups, "tables", f"{groups} items", len(step.tables))
    _require(len(step.slots) == groups, "slots", f"{groups} items", len(step.slots))
    tokens = sum(step.ends) - sum(step.starts)
    blocks = {number: pool.num_blocks for pool in pools_of(plan) for number in pool.groups}
    for number, group in enumerate(plan.groups):
        table, slots = step.tables[number], step.slots[number]
        columns = 1 if group.keep in ("ring", "state") else -(-max(step.ends) // group.block_tokens)
        fits = len(table) == chunks and table.shape[1] >= columns
        _require(fits, f"tables[{number}]", f"[{chunks}, {columns} or more]", list(table.shape))
        _require(len(slots) == tokens, f"slots[{number}]", f"{tokens} items", len(slots))
        _require_below(int(table.max()), blocks[number], f"tables[{number}]", "blocks")
        size = 1 if group.keep == "state" else group.block_tokens
        _require_below(int(slots.max()), blocks[number] * size, f"slots[{number}]", "slots")
    for number, copy in enumerate(step.copies):
        field = f"copies[{number}]"
        _require_below(copy.group.value, groups, field, "a group")
        _require_below(max(copy.source, copy.target), blocks[copy.group.value], field, "blocks")


def _require_below(number: int, limit: int, field: str, what: str) -> None:
    _require(number < limit, field, f"{what} below {limit}", number)


def _require(holds: bool, field: str, expected: str, got: object) -> None:
    if not holds:
        raise BadInput(f"expected {expected}, got {got}", f"step.{field}")
