"""A failure in a trace, told as the story of its block."""

from collections.abc import Iterable

from multikv_conformance.trace.shadow import SCRATCH, SPOILT, Block, Cell, Live, Shadow
from multikv_conformance.verdict.finding import Finding, Mismatch
from multikv_contract import trace

_MOST_COLUMNS = 24
RULES = {
    "reads": "Every read returns what the same prefix wrote.",
    "writes": "No write lands on what a request will still read, and every token has a slot.",
    "transfers": "Nothing else uses a block while a transfer does; the device does not order them.",
    "leaks": "Each block is held or free: none leaks, none is freed twice, none has two uses.",
    "progress": "Whatever fits finishes, with the tokens that the model sampled.",
    "reuse": "A prefix that the engine's policy keeps, and had no need to evict, is hit.",
    "stand-in": "The engine's real code does what the fast stand-in for it does.",
}


def broken(
    shadow: Shadow, checker: str, subject: str, difference: str, story: Iterable[str] = ()
) -> Mismatch:
    where = " · ".join(filter(None, (shadow.now, subject)))
    return Mismatch(Finding("allocate", where, difference, RULES[checker], tuple(story), checker))


def token_of(shadow: Shadow, live: Live, number: int, position: int) -> str:
    group = shadow.groups[number]
    keeps = f"{group.keep} {group.span}" if group.span is not None else group.keep
    return f"request {live.name}, token {position}, group {number} ({keeps})"


def block_story(block: Block | None) -> list[str]:
    return [f"block {block.id}, {line}" for line in block.story] if block else []


def request_story(live: Live, group: int) -> str:
    """Its hit, its identity and the end of its table."""
    held = live.tables[group].blocks
    end = max(held, default=-1) + 1
    columns = range(max(0, end - _MOST_COLUMNS), end)
    table = ["…"] * bool(columns.start) + [str(held[c].id) if c in held else "-" for c in columns]
    hit = live.hit or 0
    return f"{live.signature}: hit {hit}, table [{', '.join(table)}] in group {group}"


def content(cell: Cell | None, live: Live, group: int, position: int) -> str:
    """What a cell holds, as one sees it who wanted this token of `live`."""
    if cell is None:
        return "holds nothing there"
    its_group, tag, its_position, writer, _ = cell
    if tag in (SPOILT, SCRATCH):
        origin = "a failed load left" if tag == SPOILT else "padding or lookahead wrote"
        return f"holds what {origin} for {writer}"
    held = f"holds token {its_position} of {writer}"
    if its_group != group:
        return f"{held} in group {its_group}"
    if its_position != position:
        return held
    if tag == live.tags[position + 1]:
        return f"{held}, which a drafter computed with another next token"
    return f"{held}, from other tokens or under another identity"


def told(record: trace.Record) -> str:
    """
    >>> told(trace.Step((trace.Chunk("a", 4, (7, 8)),))), told(trace.End("a", "aborted"))
    ('a runs tokens 4-5', 'a ends as aborted')
    """
    match record:
        case trace.Step(chunks):
            spans = (
                f"{c.request} runs tokens {c.start}-{c.start + len(c.tokens) - 1}" for c in chunks
            )
            return ", ".join(spans)
        case trace.Load(name) | trace.Send(name):
            return f"the {record.op} of {name} begins"
        case trace.Arrived(name, failed_at):
            return f"the transfer of {name} {'ends' if failed_at is None else 'fails'}"
        case trace.Release(name):
            return f"{name} is preempted"
        case trace.End(name, reason):
            return f"{name} ends as {reason}"
    return record.op
