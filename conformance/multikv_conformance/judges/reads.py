"""Every read returns what the same prefix wrote.

A row is read once, and again only if its block changes: `writes` guards it in between.
"""

from multikv_conformance.judges.story import block_story, broken, content, request_story, token_of
from multikv_conformance.trace.shadow import SPOILT, Block, Live, Shadow, first_seen, following
from multikv_conformance.verdict.finding import Mismatch


class SpoiltRead(Exception):
    """A read of what a failed load left. It is a failure only if the engine keeps the result."""

    def __init__(self, failure: Mismatch) -> None:
        self.failure = failure


def read_rows(shadow: Shadow, live: Live, number: int, start: int, end: int) -> None:
    """What tokens from `start` to `end` see in a paged group, themselves included."""
    group, table = shadow.groups[number], live.tables[number]
    size, first = group.block_tokens, first_seen(group, start)
    checked = max(first, min(table.checked, start))
    table.checked = 0  # unless all is well
    spans = [range(max(first, c * size), min(checked, (c + 1) * size)) for c in table.changed]
    for positions in (*sorted(spans, key=lambda span: span.start), range(checked, end)):
        for position in positions:
            _read(shadow, live, number, position, position // size, position % size)
    table.changed.clear()
    table.checked = end


def read_ring(shadow: Shadow, live: Live, number: int, start: int) -> None:
    group = shadow.groups[number]
    for position in range(max(first_seen(group, start), (live.hit or 0) * group.restarts), start):
        _read(shadow, live, number, position, 0, position % group.block_tokens)


def read_state(shadow: Shadow, live: Live, number: int, block: Block | None, start: int) -> None:
    cell = block and block.cells.get(0)
    if not cell or cell[:2] != (number, live.tags[start]):
        raise _wrong(shadow, live, number, start - 1, block, 0)


def read_zeros(shadow: Shadow, live: Live, number: int, block: Block | None) -> None:
    """The state before a request's first token."""
    if block and block.cells:
        writer = next(iter(block.cells.values()))[3]
        difference = f"starts from block {block.id}, which holds what {writer} left, and not zeros"
        story = [*block_story(block), request_story(live, number)]
        raise broken(shadow, "reads", token_of(shadow, live, number, 0), difference, story)


def _read(shadow: Shadow, live: Live, number: int, position: int, column: int, offset: int) -> None:
    block = live.tables[number].blocks.get(column)
    cell = block and block.cells.get(offset)
    if not cell or cell[0] != number or cell[1] != live.tags[position + 1]:
        raise _wrong(shadow, live, number, position, block, offset, column)
    if cell[4] is not None and following(live, position) not in (None, cell[4]):
        raise _wrong(shadow, live, number, position, block, offset, column)


def _wrong(
    shadow: Shadow,
    live: Live,
    number: int,
    position: int,
    block: Block | None,
    offset: int,
    column: int = -1,
) -> Exception:
    cell = block.cells.get(offset) if block else None
    if block is not None:
        difference = f"read block {block.id}, which {content(cell, live, number, position)}"
    elif block := live.tables[number].former.get(column):
        difference = f"needs block {block.id}, which it has released"
    else:
        difference = "has no block for it"
    story = [*block_story(block), request_story(live, number)]
    failure = broken(shadow, "reads", token_of(shadow, live, number, position), difference, story)
    return SpoiltRead(failure) if cell and cell[1] == SPOILT else failure
