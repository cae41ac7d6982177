"""The known shapes of an allocator's wrong answers."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from multikv_conformance.verdict.finding import Path
from multikv_contract import Admit, Batch, Event, Outcome, Plan
from multikv_reference.allocate import ListAllocator
from multikv_reference.prefixes import Prefix
from multikv_reference.sizes import pool_of
from multikv_reference.tables import lengths_kept


def allocator_shapes(
    plan: Plan, model: ListAllocator, event: Event, right: Outcome, path: Path, got: Any
) -> Iterator[str]:
    """Sentences that say what `got` is. `model` has just given the outcome `right`."""
    if not isinstance(got, int):
        return
    if path[0] == "slots" and len(path) == 3 and isinstance(event, Batch) and "slots" in right:
        yield from _slot(plan, event, right, int(path[1]), int(path[2]), got)
    if path[0] == "hit" and isinstance(event, Admit) and got > right.get("hit", got):
        yield from _hit(plan, model, Prefix.of(event.prompt[:got]))
    if path[0] == "free" and "error" in right:
        yield "The event was refused, and a refusal changes nothing."


def _slot(
    plan: Plan, batch: Batch, right: Outcome, number: int, token: int, got: int
) -> Iterator[str]:
    slots, own = right["slots"][number], plan.groups[number].block_tokens
    if token >= len(slots):
        return
    if plan.groups[number].keep == "state":
        for step, word in ((1, "next"), (-1, "previous")):
            if got and 0 <= token + step < len(slots) and slots[token + step] == got:
                yield f"Block {got} is for the state after the {word} token."
        return
    places = [
        (row, start + place)
        for row, (chunk, start) in enumerate(zip(batch.chunks, right["starts"], strict=True))
        for place in range(len(chunk.tokens))
    ]
    row, position = places[token]
    table = right["tables"][number][row]
    for other, group in enumerate(plan.groups):
        for column, scale, place in product((own, group.block_tokens), repeat=3):
            blocks = table[position // column :][:1]
            if blocks and blocks[0] * scale + position % place == got != slots[token]:
                yield f"{got} counts in group {other}'s blocks of {group.block_tokens}."
    for other, theirs in enumerate(right["slots"]):
        if got and other != number and theirs[token] == got:
            yield f"{got} is this token's slot in group {other}."


def _hit(plan: Plan, model: ListAllocator, prefix: Prefix) -> Iterator[str]:
    for number, group in enumerate(plan.groups):
        pool = model.pools[pool_of(plan, number)]
        keys = ((number, Prefix.of(prefix[:n]).digest) for n in lengths_kept(group, len(prefix)))
        if len(prefix) % group.block_tokens:
            yield f"{len(prefix)} tokens end inside a block of group {number}."
        elif not all(map(pool.find, keys)):
            yield f"Group {number}, which keeps {group.keep}, lacks these {len(prefix)} tokens."
