"""What an allocator does, as the lines of a trace."""

from collections.abc import Iterator, Sequence

from multikv_contract import Chunk, Options, Plan, Step, trace
from multikv_reference.sizes import pool_of, pool_sizes

Tables = dict[str, list[list[int]]]  # request, group, column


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
    for request, tables in after.items():
        for group, table in enumerate(tables):
            if request not in before or before[request][group] != table:
                yield trace.Table(request, group, tuple(table))


def step_tables(chunks: Sequence[Chunk], step: Step) -> Tables:
    """What each request holds while the step runs."""
    return {c.request: [t[row].tolist() for t in step.tables] for row, c in enumerate(chunks)}


def fresh_blocks(plan: Plan, before: Tables, during: Tables, step: Step) -> list[tuple[int, int]]:
    """Each (group, block) that a step takes and does not copy to, so that it holds nothing yet.

    A page that comes back in another column was released and taken again.
    """
    copied = [(copy.group.value, copy.target) for copy in step.copies]
    fresh = []
    for request, tables in during.items():
        for group, table in enumerate(tables):
            old = before[request][group]
            for column, block in enumerate(table):
                held = old if plan.groups[group].keep == "state" else old[column : column + 1]
                if block and block not in held and (group, block) not in copied:
                    fresh.append((group, block))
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
