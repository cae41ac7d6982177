"""No write, padding, zeroing, copy or transfer lands on something that a request will still read.

States and rings are read whole by every step, so `reads` finds what was done to them.
"""

from collections.abc import Iterator

from multikv_conformance.judges.story import block_story, broken, request_story, token_of
from multikv_conformance.trace.shadow import (
    SCRATCH,
    SPOILT,
    Block,
    Cell,
    Live,
    Shadow,
    Transfer,
    first_seen,
    following,
)
from multikv_contract import BadInput, trace


def write_tokens(
    shadow: Shadow, live: Live, number: int, chunk: trace.Chunk, *, spoilt: bool = False
) -> None:
    """A chunk's rows in a paged group or a ring, and then its lookahead."""
    group, table = shadow.groups[number], live.tables[number].blocks
    size, ring, end = group.block_tokens, group.keep == "ring", live.length
    slots, last = chunk.slots[number] if chunk.slots else None, None
    for position in range(chunk.start, end + chunk.lookahead * (not ring)):
        block, offset = table.get(0 if ring else position // size), position % size
        if slots is not None and position < end:
            slot = slots[position - chunk.start]
            block = shadow.block(group.pool, None if slot is None else slot // size)
            offset = (slot or 0) % size
        if block is None and ring:  # of a long chunk it needs only the end
            continue
        if block is None or block is not last:
            last = _own(shadow, live, number, position, block)
        if position >= end:
            cell: Cell = number, SCRATCH, position, live.signature, None
        else:
            after = following(live, position) if group.reads_ahead else None
            cell = (
                number,
                SPOILT if spoilt else live.tags[position + 1],
                position,
                live.signature,
                after,
            )
        put(shadow, last, offset, cell, live.name)


def write_states(shadow: Shadow, live: Live, state: trace.State, *, spoilt: bool = False) -> None:
    for length, number in state.saved:
        if not live.start < length <= live.length:
            raise BadInput(f"saves a state after {length} tokens, outside its chunk", "states")
        if block := shadow.block(shadow.groups[state.group].pool, number):
            _own(shadow, live, state.group, length - 1, block)
            tag = SPOILT if spoilt else live.tags[length]
            replace(
                shadow, block, {0: (state.group, tag, length - 1, live.signature, None)}, live.name
            )


def pad(shadow: Shadow, number: int, slot: int) -> None:
    group = shadow.group(number)
    size = 1 if group.keep == "state" else group.block_tokens
    if block := shadow.block(group.pool, slot // size):
        _use(shadow, block, "padding")
        put(shadow, block, slot % size, (number, SCRATCH, 0, "no request", None), "padding")
        block.story.append(f"{shadow.now}: padding was written to it")


def overwrite(shadow: Shadow, block: Block, cells: dict[int, Cell], what: str) -> None:
    """A zeroing or a copy, which the device does before the next step."""
    _use(shadow, block, what)
    replace(shadow, block, cells, what)
    block.story.append(f"{shadow.now}: {what} overwrote it")


def put(shadow: Shadow, block: Block, offset: int, cell: Cell, writer: str) -> None:
    old = block.cells.get(offset)
    if old is not None and old[:2] != cell[:2]:
        _guard(shadow, block, offset, writer)
    block.cells[offset] = cell


def replace(shadow: Shadow, block: Block, cells: dict[int, Cell], writer: str) -> None:
    for offset, old in block.cells.items():
        if old[:2] != cells.get(offset, ())[:2]:
            _guard(shadow, block, offset, writer)
    block.cells = cells


def begin_load(shadow: Shadow, live: Live, load: trace.Load) -> Transfer:
    cells = list(rows_of(shadow, live, load.start, load.end))
    for number, block_id in load.states:
        if block := shadow.block(shadow.group(number).pool, block_id):
            cells.append(
                (block, 0, (number, live.tags[load.end], load.end - 1, live.signature, None))
            )
    transfer, what = Transfer(live.name, "load", cells), f"the load of {live.name}"
    for block in transfer.blocks:
        _refuse_during_transfer(shadow, block, what)
        if block.busy > shadow.done and not load.ordered:
            difference = (
                f"{what} begins on block {block.id} before step {block.busy} has ended,"
                f" in which {block.user} uses that block"
            )
            raise broken(shadow, "transfers", "", difference, block_story(block))
        block.story.append(f"{shadow.now}: {what} began")
    for block, offset, cell in cells:
        put(shadow, block, offset, cell, what)
        del block.cells[offset]
    return transfer


def rows_of(shadow: Shadow, live: Live, start: int, end: int) -> Iterator[tuple[Block, int, Cell]]:
    """The rows from `start` in the blocks that a request of `end` tokens needs and has."""
    for number, group in enumerate(shadow.groups):
        if group.keep != "state" and not group.restarts:
            size, table = group.block_tokens, live.tables[number].blocks
            first = first_seen(group, end)
            first -= first % size * (group.keep != "ring")
            for position in range(max(start, first), end):
                if block := table.get(0 if group.keep == "ring" else position // size):
                    tag = live.tags[position + 1]
                    yield block, position % size, (number, tag, position, live.signature, None)


def _own(shadow: Shadow, live: Live, number: int, position: int, block: Block | None) -> Block:
    """The block that a request is about to write, which it must hold."""
    if block is None or all(holder[:2] != (live.name, number) for holder in block.holders):
        what = "its lookahead" if position >= live.length else "it"
        difference = f"{what} has no slot"
        if block is not None:
            difference = f"{what} is written to block {block.id}, which is not in its table"
        story = [*block_story(block), request_story(live, number)]
        raise broken(shadow, "writes", token_of(shadow, live, number, position), difference, story)
    if block.user != live.name or not block.cells:
        line = f"{shadow.now}: {live.name} wrote it from token {position}"
        block.story.append(line)
    _use(shadow, block, live.name)
    return block


def _use(shadow: Shadow, block: Block, user: str) -> None:
    _refuse_during_transfer(shadow, block, user)
    block.busy, block.user = shadow.steps + 1, user


def _refuse_during_transfer(shadow: Shadow, block: Block, writer: str) -> None:
    for transfer in block.transfers:
        if transfer.kind == "load":
            difference = f"{writer} writes block {block.id} during the load of {transfer.request}"
            raise broken(shadow, "transfers", "", difference, block_story(block))


def _guard(shadow: Shadow, block: Block, offset: int, writer: str) -> None:
    """The cell is about to change."""
    for transfer in block.transfers:
        if any(cell[:2] == (block, offset) for cell in transfer.cells):
            difference = (
                f"{writer} overwrites block {block.id} during the send of {transfer.request}"
            )
            raise broken(shadow, "transfers", "", difference, block_story(block))
    for name, number, column in sorted(block.holders):
        live, group = shadow.requests[name], shadow.groups[number]
        table, position = live.tables[number], column * group.block_tokens + offset
        needed = range(first_seen(group, live.length - live.drafts), table.checked)
        if position in needed and position < live.length and column not in table.changed:
            difference = f"{writer} overwrites it in block {block.id}"
            story = [*block_story(block), request_story(live, number)]
            subject = token_of(shadow, live, number, position)
            raise broken(shadow, "writes", subject, difference, story)
