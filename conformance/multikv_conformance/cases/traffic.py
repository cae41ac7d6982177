"""Random events that mostly make sense, given the requests so far."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from random import Random

from multikv_conformance.cases.features import FeatureCount
from multikv_conformance.cases.script import Script, text
from multikv_conformance.measures import requests_that_fit
from multikv_conformance.trace.ledger import History
from multikv_contract import (
    Admit,
    Batch,
    Chunk,
    Event,
    Fork,
    Free,
    Options,
    Plan,
    Preempt,
    Resume,
    Rollback,
)

_NAMES = "abcde"
_MOVES = ("step", "admit", "fork", "preempt", "resume", "free", "misuse")


def life_cycle(
    random: Random, plan: Plan, options: Options, moves: int, fills: bool, seen: Counter[str]
) -> tuple[Event, ...]:
    """At its end all blocks return; if it `fills`, they then serve as many requests as fit."""
    script = Script(plan, options)
    traffic, features = Traffic(options, script.requests), FeatureCount(plan, script.model, seen)
    names = [random.choice(("busy", random.choice(_MOVES))) for _ in range(moves)]
    made = [getattr(traffic, name)(random) for name in names]
    for event in chain(*made, traffic.fill(requests_that_fit(plan) * fills)):
        script.attempt(event)
        features.see(script.answers[-1])
    return tuple(answer.event for answer in script.answers)


class Traffic:
    """Each method yields events, and sees in `requests` what the earlier ones did."""

    def __init__(self, options: Options, requests: Mapping[str, History]) -> None:
        self._options, self._requests = options, requests
        # Texts that agree for a while and then part, some in a single token, so that hits vary.
        main, other = text(1, options.max_len), text(2, options.max_len)
        parted = (main[:cut] + other[cut:] for cut in (0, 7, 16))
        self._texts = [main, main, main, *parted, (*main[:4], 0, *main[5:])]

    def admit(self, random: Random) -> Iterator[Event]:
        for name in self._unused()[:1]:
            yield Admit(
                name, random.choice(self._texts)[: random.randint(1, self._options.max_len)]
            )

    def step(self, random: Random) -> Iterator[Event]:
        for name in self._where(lambda history: history.drafts > 0):
            yield Rollback(name, random.randint(0, self._requests[name].drafts))
        ready = self._where(lambda h: not h.preempted and len(h.tokens) < self._options.max_len)
        if ready:
            names = random.sample(ready, random.randint(1, len(ready)))
            yield Batch(tuple(self._chunk(name, random) for name in names))

    def fork(self, random: Random) -> Iterator[Event]:
        parents = self._where(lambda history: not history.preempted and not history.drafts)
        for child in self._unused()[:1] if parents else ():
            yield Fork(random.choice(parents), child)

    def preempt(self, random: Random) -> Iterator[Event]:
        if running := self._where(lambda history: not history.preempted):
            yield Preempt(random.choice(running))

    def resume(self, random: Random) -> Iterator[Event]:
        if waiting := self._where(lambda history: history.preempted):
            yield Resume(random.choice(waiting))

    def free(self, random: Random) -> Iterator[Event]:
        if self._requests:
            yield Free(random.choice(list(self._requests)))

    def misuse(self, random: Random) -> Iterator[Event]:
        """An event that pays no heed to the state, and is usually refused."""
        name, other = random.choice(_NAMES), random.choice(_NAMES)
        limits = (self._options.max_len, min(self._options.step_tokens, 64))
        tokens = (1,) * random.choice((0, 1, 2, 4, *limits, *(limit + 1 for limit in limits)))
        chunk = Chunk(name, tokens, random.choice((0, 0, 1, self._options.draft_tokens + 1)))
        events: list[Event] = [Admit(name, tokens), Rollback(name, random.randint(0, 4))]
        events += [Batch((chunk,)), Batch((Chunk(other, (1,)), chunk)), Batch(())]
        events += [Fork(name, other), Preempt(name), Resume(name), Free(name)]
        yield random.choice(events)

    def busy(self, random: Random) -> Iterator[Event]:
        """Several moves, in about the mix of a serving engine."""
        moves = (self.step, self.admit, self.free, self.fork, self.preempt, self.resume)
        for move in random.choices(moves, (12, 4, 3, 1, 1, 2), k=8):
            yield from move(random)

    def fill(self, count: int) -> Iterator[Event]:
        """`count` requests that share nothing grow to `max_len` side by side, and end."""
        yield from (Free(name) for name in list(self._requests))
        length, most = self._options.max_len, self._options.step_tokens
        texts = {name: text(10 + number, length) for number, name in enumerate(_NAMES[:count])}
        yield from (Admit(name, tokens) for name, tokens in texts.items())
        while chunks := tuple(
            Chunk(name, texts[name][len(history.tokens) :][:most])
            for name, history in self._requests.items()
            if len(history.tokens) < length
        ):
            before = dict(self._requests)
            yield Batch(chunks)
            if before == self._requests:
                break
        yield from (Free(name) for name in list(self._requests))

    def _chunk(self, name: str, random: Random) -> Chunk:
        history, options = self._requests[name], self._options
        start = len(history.tokens)
        following = (
            history.prompt[start:] + random.choice(self._texts)[max(start, len(history.prompt)) :]
        )
        to_boundary = (size - start % size for size in (4, 8, 12))
        length = random.choice((1, random.randint(1, 24), *to_boundary))
        tokens = following[: min(length, options.step_tokens)]
        drafts = random.choice((0, random.randint(0, min(options.draft_tokens, len(tokens) - 1))))
        if drafts and random.random() < 0.5:
            tokens = (*tokens[:-1], 255)
        return Chunk(name, tokens, drafts)

    def _where(self, holds: Callable[[History], bool]) -> list[str]:
        return [name for name, history in self._requests.items() if holds(history)]

    def _unused(self) -> list[str]:
        return [name for name in _NAMES if name not in self._requests]
