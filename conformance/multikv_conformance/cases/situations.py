"""Choosing few workloads that reach much, for an engine whose real code is slow.

A *situation* is something in a trace that an engine's bookkeeping may treat in a way of its own.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from math import fsum
from random import Random

from multikv_conformance.trace.shadow import first_seen
from multikv_contract import Case, trace
from multikv_contract.workload import Setting

_DRAWS = 4  # of the slow settings, for each workload
_AGAIN = 0.2  # what a situation is still worth, for each time that it has been reached
_START_COST = 4


@dataclass(frozen=True)
class Reach:
    """A workload's situations. Its `cost` counts steps, their chunks, and copies."""

    case: Case
    situations: frozenset[str]
    cost: float


def reach(case: Case, header: trace.Header, records: Iterable[trace.Record]) -> Reach:
    watch = _Watch(header)
    for record in records:
        watch.see(record)
    return Reach(case, frozenset(watch.found), watch.cost)


class Choice:
    """Draws values of the slow settings for each workload, and deals out the best in turn."""

    def __init__(
        self, random: Random, reaches: Sequence[Reach], settings: Mapping[str, Sequence[Setting]]
    ) -> None:
        self._reached: dict[object, float] = defaultdict(float)
        self.left = [
            (each, {name: random.choice(values) for name, values in settings.items()})
            for each, _ in product(reaches, range(_DRAWS))
        ]

    def take(self) -> tuple[Reach, dict[str, Setting]]:
        """The one that adds most for its cost: situations, and those under each setting."""
        best = max(self.left, key=lambda drawn: self._gain(*drawn) / drawn[0].cost)
        self.left = [drawn for drawn in self.left if drawn[0] is not best[0]]
        return best

    def ran(self, taken: Reach, values: dict[str, Setting], share: float) -> None:
        for feature in (*taken.situations, *_pairs(taken, values)):
            self._reached[feature] += share

    def _gain(self, each: Reach, values: dict[str, Setting]) -> float:
        alone = (len(values) * _AGAIN ** self._reached[one] for one in each.situations)
        paired = (_AGAIN ** self._reached[two] for two in _pairs(each, values))
        return fsum((*alone, *paired))


def _pairs(each: Reach, values: dict[str, Setting]) -> Iterable[tuple[str, object]]:
    options = each.case.options
    facts = ("caching", options.prefix_caching), ("drafts", options.draft_tokens)
    return product(each.situations, (*values.items(), *facts))


class _Watch:
    """`_last` has, for each request, what happened to it since its last chunk."""

    def __init__(self, header: trace.Header) -> None:
        self._groups, self._flying = header.groups, header.steps_in_flight > 1
        self.found: set[str] = set()
        self.cost = float(_START_COST)
        self._prompts: dict[str, int] = {}
        self._last: dict[str, str] = {}
        self._drafts: dict[str, int] = {}
        self._written: set[int] = set()  # blocks that have held a state
        self._moves: list[trace.Copy | trace.Zero] = []  # since the last step
        self._batch = self._tokens = 0  # of the last step
        self._left = ""  # what last happened to the last request that left

    def see(self, record: trace.Record) -> None:
        match record:
            case trace.Request(name, tokens):
                self._last[name] = "a turn" if name in self._prompts else "nothing"
                self._prompts[name] = len(tokens)
            case trace.Release(name) | trace.End(name):
                self._left, self._last[name] = self._last[name], "preemption"
            case trace.Load(name):
                self._last[name] = "a load"
            case trace.Rollback(name, rejected):
                accepted = self._drafts[name] - rejected
                self._last[name] = f"{min(accepted, 2)} accepted and {min(rejected, 1)} rejected"
            case trace.Copy(late=True):
                self.cost += 1
                self.found.add(f"a copy after a step of {min(self._batch, 2)} requests")
            case trace.Copy() | trace.Zero():
                self._moves.append(record)
            case trace.Step(chunks) if chunks:
                self._step(chunks)

    def _step(self, chunks: tuple[trace.Chunk, ...]) -> None:
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        copies = [move for move in self._moves if isinstance(move, trace.Copy)]
        self.cost += 1 + len(chunks) * len(self._groups) / 2 + len(copies)
        kinds = sorted({self._kind(chunk) for chunk in chunks})
        found = {f"{first} beside {second}" for first, second in combinations(kinds, 2)}
        found.add(f"{min(len(chunks), 5)} requests, {'mixed' if kinds[1:] else kinds[0]}")
        if len(chunks) < self._batch:
            found.add(f"{min(len(chunks), 5)} requests after more, in {kinds[-1]}")
        if tokens < self._tokens and tokens & (tokens - 1):
            found.add(f"an uneven step after a longer one, in {kinds[-1]}")
        reads = {state.read for chunk in chunks for state in chunk.states}
        shared = sum(copy.target not in reads for copy in copies)
        zeroed = sum(len(move.blocks) for move in self._moves if isinstance(move, trace.Zero))
        found.add(f"{min(shared, 2)} copies on write and {min(zeroed, 2)} blocks zeroed")
        for chunk in chunks:
            found |= {f"{self._kind(chunk)} {what}" for what in self._details(chunk, copies)}
        for chunk in chunks:
            self._last[chunk.request], self._drafts[chunk.request] = "a chunk", chunk.drafts
            self._written |= {block for state in chunk.states for _, block in state.saved}
        self.found |= found
        self._batch, self._tokens, self._moves = len(chunks), tokens, []

    def _kind(self, chunk: trace.Chunk) -> str:
        prompt, certain = self._prompts[chunk.request], len(chunk.tokens) - chunk.drafts
        part = (
            "a first chunk"
            if not chunk.start
            else "a chunk"
            if chunk.start < prompt
            else "a decode"
        )
        size = "of one token" if certain == 1 else "of few" if certain < 4 else "of many"
        return f"{part} {size}{' with drafts' * (chunk.drafts > 0)}"

    def _details(self, chunk: trace.Chunk, copies: list[trace.Copy]) -> Iterator[str]:
        last, end = self._last[chunk.request], chunk.start + len(chunk.tokens)
        yield f"after {last}{', in flight' * self._flying}"
        if last in ("nothing", "preemption", "a load") and self._left:
            yield f"after {last}, in the place of one that left after {self._left}"
        if chunk.drafts < self._drafts.get(chunk.request, 0):
            yield f"with fewer drafts, after {last}"
        for group in self._groups:
            size, keep = group.block_tokens, group.keep
            alike = sum(each.keep == keep for each in self._groups) > 1
            uneven = any(each.block_tokens < size for each in self._groups)
            model = f"{keep}{' twice' * alike}{' in larger blocks' * uneven}"
            yield f"in {model}{', from a hit' * (last == 'nothing' and chunk.start > 0)}"
            if (end - 1) // size > max(chunk.start - 1, 0) // size:
                yield f"across a block of {keep}, after {last}"
            if keep != "ring" and first_seen(group, chunk.start) >= size:
                yield f"past a block of {keep}"
            if keep == "chunk" and first_seen(group, end - 1) > chunk.start:
                yield "across a chunk"
        for state in chunk.states:
            if not chunk.start and state.read in self._written:
                yield "on a recycled state"
            if len(state.saved) > 1 + chunk.drafts:
                yield f"with a checkpoint, in state group {state.group != chunk.states[0].group:d}"
            if any(copy.target == state.read for copy in copies):
                yield f"on a copied state, after {last}"
