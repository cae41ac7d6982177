"""What an allocator does, as the lines of a trace."""

from collections.abc import Iterator, Sequence
from itertools import compress
from operator import ne

from multikv_contract import Chunk, Options, Plan, Step, trace
from multikv_reference.sizes import pool_of, pool_sizes

Tables = dict[str, list[list[int]]]  # request, group, column
_LONG_TABLE = 64


def pools(plan: Plan) -> tuple[trace.Pool, ...]:
    return tuple(trace.Pool(size, reserved=(0,)) for size in pool_sizes(plan))


def groups(plan: Plan, options: Options) -> tuple[trace.Group, ...]:
    """A ring serves the tokens that no draft can have overwritten.

    A chunk that begins inside a block holds one block more than the plan reserves.
    """
    described = []
    for number, group in enumerate(plan.groups):
        span, most = group.span, group.blocks_per_request
        if group.keep == "ring":
            span = max(0, group.block_tokens - options.draft_tokens)
        if group.keep == "chunk" and (span or 0) % group.block_tokens:
            most += 1
        pool = pool_of(plan, number)
        described.append(trace.Group(group.keep, group.block_tokens, span, pool, most))
    return tuple(described)


def changed_tables(before: Tables, after: Tables) -> Iterator[trace.Table]:
    """A short table is given whole, and of a long one only the columns that changed."""
    for request, tables in after.items():
        for group, table in enumerate(tables):
            old = before[request][group] if request in before else None
            if old == table:
                continue
            if old is None or len(table) < _LONG_TABLE or len(table) < len(old):
                yield trace.Table(request, group, tuple(table))
            else:
                changed = _changed_columns(old, table)
                blocks = tuple(table[changed[0] : changed[-1] + 1])
                yield trace.Table(request, group, blocks, column=changed[0])


def _changed_columns(old: list[int], table: list[int]) -> list[int]:
    """The columns of `table` that `old` lacks, or has another block in."""
    return [*compress(range(len(old)), map(ne, old, table)), *range(len(old), len(table))]


def step_tables(chunks: Sequence[Chunk], step: Step) -> Tables:
    """What each request holds while the step runs."""
    return {c.request: [t[row].tolist() for t in step.tables] for row, c in enumerate(chunks)}


def fresh_blocks(plan: Plan, before: Tables, during: Tables, step: Step) -> list[tuple[int, int]]:
    """Each (group, block) that a step takes and does not copy to, so that it holds nothing yet.

    A page that comes back in another column was released and taken again.
    """
    copied = {(copy.group.value, copy.target) for copy in step.copies}
    fresh = []
    for request, tables in during.items():
        for group, table in enumerate(tables):
            old = before[request][group]
            if plan.groups[group].keep == "state":
                taken = [block for block in table if block not in old]
            else:
                taken = [table[column] for column in _changed_columns(old, table)]
            fresh += [(group, block) for block in taken if block and (group, block) not in copied]
    return fresh


def copies(plan: Plan, step: Step) -> Iterator[trace.Copy]:
    for copy in step.copies:
        yield trace.Copy(int(copy.source), int(copy.target), pool_of(plan, copy.group.value))


def traced_chunks(
    plan: Plan, chunks: Sequence[Chunk], step: Step, lookahead: Sequence[int]
) -> Iterator[trace.Chunk]:
    """The last `lookahead` drafts of each chunk are no tokens, but slots for a drafter."""
    first, mappings = 0, [slots.tolist() for slots in step.slots]
    for row, chunk in enumerate(chunks):
        start, count = int(step.starts[row]), len(chunk.tokens) - lookahead[row]
        slots: list[tuple[int, ...] | None] = []
        states = []
        for number, group in enumerate(plan.groups):
            own = tuple(mappings[number][first : first + count])
            slots.append(None if group.keep == "state" else own)
            if group.keep == "state":
                table = step.tables[number][row].tolist()
                saved = tuple((start + 1 + at, block) for at, block in enumerate(own) if block)
                states.append(trace.State(number, table[0] if table else None, saved))
        first += len(chunk.tokens)
        yield trace.Chunk(
            chunk.request,
            start,
            chunk.tokens[:count],
            chunk.drafts - lookahead[row],
            slots=tuple(slots),
            states=tuple(states),
            lookahead=lookahead[row],
        )
