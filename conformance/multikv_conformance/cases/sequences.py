"""Life cycles for an engine that shows only logits: making them, and making one smaller."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random

from multikv_conformance.cases.reductions import defaulted, smaller_event, without_some
from multikv_contract import Batch, Chunk, Fork, Free, Rollback
from multikv_contract.sequences import Event, Reload, Restore, Save, SequenceCase, Setup
from multikv_contract.workload import Setting
from multikv_models.miniatures import VOCABULARY

_MOVES = 16
# The sizes of prompt chunks: within a window and a micro-batch, across them, and filling a cache.
_SIZES = ((1, 2, 3, 5, 8), (1, 3, 7, 13, 20, 33), (2, 17, 40, 70, 130))


def sequence_case(
    random: Random, checkpoint: str, settings: Mapping[str, Sequence[Setting]]
) -> SequenceCase:
    """Each case has only some kinds of move, so that those meet each other often."""
    setup = Setup(
        max_requests=random.choice((1, 2, 3, 3, 4, 4, 6)),
        cache_tokens=random.choice((256, 256, 512, 1024)),
        draft_tokens=random.choice((0, 1, 3, 3, 5)),
        settings={name: random.choice(values) for name, values in settings.items()},
    )
    return SequenceCase(checkpoint=checkpoint, setup=setup, events=_Life(random, setup).events())


class _Life:
    """It supposes that nothing is refused. If something is, the later events still make a case."""

    def __init__(self, random: Random, setup: Setup) -> None:
        self._random, self._setup = random, setup
        self._names = list("abcdef"[: setup.max_requests])
        self._sizes = random.choice(_SIZES)
        self._live: list[str] = []
        self._saved: list[Save] = []

    def events(self) -> tuple[Event, ...]:
        random = self._random
        moves: list[Callable[[], list[Event]]]
        moves = [self._drafts, self._trim, self._fork, self._save, self._restore, self._free]
        moves = [*random.sample([*moves, self._reload], random.randint(2, 5)), self._prefill]
        moves += random.sample([self._decode, self._prefill, self._drafts], 2)
        events = self._prefill()
        for _ in range(_MOVES):
            events += random.choice(moves)() if self._live else self._prefill()
        return (*events, Batch(tuple(self._chunk(name, 2) for name in self._live)))

    def _prefill(self) -> list[Event]:
        names = self._some(self._names)
        return [Batch(tuple(self._chunk(n, self._random.choice(self._sizes)) for n in names))]

    def _decode(self) -> list[Event]:
        """Steps of one shape in a row, for which an engine may reuse what it built."""
        names, steps = self._some(self._live), self._random.randint(1, 4)
        return [Batch(tuple(self._chunk(name, 1) for name in names)) for _ in range(steps)]

    def _drafts(self) -> list[Event]:
        """Some requests verify drafts, perhaps beside others' prompts, and reject some."""
        random, most = self._random, self._setup.draft_tokens or 2
        drafts = {name: random.randint(1, most) for name in self._some(self._live)}
        chunks = [self._chunk(name, 1 + count, count) for name, count in drafts.items()]
        others = [name for name in self._names if name not in drafts and random.random() < 0.6]
        chunks += [self._chunk(name, random.choice(self._sizes)) for name in others]
        random.shuffle(chunks)
        rejected = [Rollback(name, random.randint(0, count)) for name, count in drafts.items()]
        return [Batch(tuple(chunks)), *(event for event in rejected if event.tokens)]

    def _trim(self) -> list[Event]:
        return [
            Rollback(self._random.choice(self._live), self._random.choice((1, 2, *self._sizes)))
        ]

    def _fork(self) -> list[Event]:
        parent = self._random.choice(self._live)
        children = self._some([name for name in self._names if name != parent])[:2]
        return [Fork(parent, self._started(child)) for child in children]

    def _save(self) -> list[Event]:
        self._saved.append(Save(self._random.choice(self._live), f"s{len(self._saved)}"))
        return [self._saved[-1], *(self._restore() if self._random.random() < 0.3 else ())]

    def _restore(self) -> list[Event]:
        """Half go back into the request that they came from, as a checkpoint does."""
        if not self._saved:
            return self._save()
        saved = self._random.choice(self._saved[-3:])
        target = self._random.choice((saved.request, self._random.choice(self._names)))
        return [Restore(self._started(target), saved.name)]

    def _reload(self) -> list[Event]:
        return [Reload()]

    def _free(self) -> list[Event]:
        return [Free(self._live.pop(self._random.randrange(len(self._live))))]

    def _chunk(self, name: str, size: int, drafts: int = 0) -> Chunk:
        tokens = tuple(self._random.randrange(VOCABULARY) for _ in range(size))
        return Chunk(self._started(name), tokens, drafts)

    def _started(self, name: str) -> str:
        self._live += [name] * (name not in self._live)
        return name

    def _some(self, names: list[str]) -> list[str]:
        return self._random.sample(names, self._random.randint(min(1, len(names)), len(names)))


def fewer_events(case: SequenceCase) -> Iterator[SequenceCase]:
    yield from (replace(case, events=events) for events in without_some(case.events))


def smaller_events(case: SequenceCase) -> Iterator[SequenceCase]:
    for number, event in enumerate(case.events):
        for smaller in smaller_event(event):
            yield replace(case, events=(*case.events[:number], smaller, *case.events[number + 1 :]))


def simpler_setup(case: SequenceCase) -> Iterator[SequenceCase]:
    setups = [
        replace(case.setup, settings=dict(s)) for s in without_some([*case.setup.settings.items()])
    ]
    yield from (replace(case, setup=setup) for setup in (*setups, *defaulted(case.setup)))


REDUCTIONS = (fewer_events, simpler_setup, smaller_events)
