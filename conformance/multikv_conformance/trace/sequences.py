"""Playing a life cycle on an engine that shows only logits, and keeping what each request holds."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from multikv_conformance.verdict.finding import Finding, Mismatch
from multikv_contract import (
    Batch,
    Chunk,
    Fork,
    Free,
    PoolFull,
    Rollback,
    RollbackTooFar,
    Unsupported,
)
from multikv_contract.sequences import Event, Reload, Restore, Save, SequenceCase, Sequences
from multikv_models.checkpoints import MAX_POSITIONS
from multikv_models.miniatures import VOCABULARY

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Tokens = tuple[int, ...]
_HAS_ROOM = "An engine refuses nothing for lack of room while it has the room that it stated."
_ROLLS_BACK = "An engine rolls back as many of the last step's drafts as it stated that it can."
_ANSWERS = (
    f"A chunk gets {VOCABULARY} logits a token: for its drafts and the token before, or more."
)


@dataclass(frozen=True)
class History:
    """`story` is how it came by its tokens. `unread` are behaviours that no logits have shown."""

    tokens: Tokens = ()
    story: tuple[str, ...] = ()
    unread: frozenset[str] = frozenset()

    def after(self, line: str, *behaviours: str) -> "History":
        return replace(self, story=(*self.story, line), unread=self.unread | {*behaviours})


@dataclass(frozen=True, eq=False)
class Reading:
    """The logits of a request's last tokens, after the step that is event `number`."""

    number: int
    request: str
    history: History
    logits: "NDArray[np.float32]"

    @property
    def start(self) -> int:
        return len(self.history.tokens) - len(self.logits)


class Player:
    """A behaviour is `seen` only once a later step has read what it left."""

    def __init__(self, case: SequenceCase, engine: Sequences) -> None:
        self._engine, self._most = engine, case.setup.max_requests
        self.room = engine.room
        self._live: dict[str, History] = {}
        self._saved: dict[str, History] = {}
        self._drafts: dict[str, int] = {}  # those that it has promised to roll back
        self.readings: list[Reading] = []
        self.seen = Counter[str]()
        for self._number, event in enumerate(case.events):
            if not isinstance(event, Rollback):
                self._drafts = {}
            with suppress(Unsupported):
                self._apply(event)

    def _apply(self, event: Event) -> None:
        live, engine = self._live, self._engine
        match event:
            case Batch(chunks):
                self._step(self._sensible(chunks))
            case Rollback(request, tokens) if request in live:
                if 0 < tokens < len(live[request].tokens):
                    self._rollback(request, len(live[request].tokens) - tokens)
            case Fork(request, child) if request in live and child != request:
                self._apply(Free(child))
                if len(live) < self._most:
                    self._fork(request, child)
            case Save(request, name) if request in live:
                engine.save(request, name)
                self._saved[name] = self._after(live[request], f"{request} is saved as {name}")
            case Restore(request, name) if name in self._saved:
                if request in live or len(live) < self._most:
                    self._restore(request, name)
            case Reload() if live:
                engine.reload()
                self._mark_all("the whole cache is saved and restored", "reloads")
            case Free(request) if request in live:
                engine.free(request)
                del live[request]

    def _sensible(self, chunks: tuple[Chunk, ...]) -> list[Chunk]:
        kept: dict[str, Chunk] = {}
        for chunk in chunks:
            name, size = chunk.request, len(chunk.tokens)
            if (
                size
                and name not in kept
                and len({*self._live, *kept, name}) <= self._most
                and self._length(name) + size <= MAX_POSITIONS
                and sum(len(c.tokens) for c in kept.values()) + size <= self.room.step_tokens
            ):
                kept[name] = replace(chunk, drafts=min(chunk.drafts, size - 1))
        return list(kept.values())

    def _step(self, chunks: list[Chunk]) -> None:
        if not chunks:
            return
        try:
            answers = self._engine.step(chunks)
        except PoolFull:
            self._require_full({c.request: self._length(c.request) + len(c.tokens) for c in chunks})
            self._mark_all("a step is refused for lack of room", "refused steps")
            return
        except Unsupported as refusal:
            raise self._failure(f"it refused the step: {refusal}", _HAS_ROOM) from None
        if len(answers) != len(chunks):
            raise self._failure(f"{len(answers)} answers for {len(chunks)} chunks", _ANSWERS)
        sizes = ", ".join(f"{chunk.request}: {len(chunk.tokens)}" for chunk in chunks)
        is_ragged = len({len(chunk.tokens) for chunk in chunks}) > 1
        self.seen.update(["steps", *["ragged steps"] * is_ragged])
        for chunk, logits in zip(chunks, answers, strict=True):
            name = chunk.request
            if logits.shape[1:] != (VOCABULARY,) or not chunk.drafts < len(logits) <= len(
                chunk.tokens
            ):
                raise self._failure(f"logits of {name}: got {list(logits.shape)}", _ANSWERS)
            if len(chunk.tokens) - 1 == chunk.drafts <= self.room.draft_tokens:
                self._drafts[name] = chunk.drafts
            before = self._live.get(name, History())
            self.seen.update(before.unread if name in self._live else ["requests"])
            line = f"{name} runs from position {len(before.tokens)} (tokens in the batch: {sizes})"
            story = self._after(before, line).story
            self._live[name] = History(before.tokens + chunk.tokens, story)
            self.readings.append(Reading(self._number, name, self._live[name], logits))

    def _rollback(self, request: str, length: int) -> None:
        before = self._live[request]
        is_promised = len(before.tokens) - length <= self._drafts.pop(request, 0)
        try:
            kept = self._engine.rollback(request, length)
        except (RollbackTooFar, Unsupported) as refusal:
            if is_promised:
                difference = f"it refuses to roll {request} back to {length} tokens: {refusal}"
                raise self._failure(difference, _ROLLS_BACK, before.story[-1:], "drafts") from None
            line = f"a rollback of {request} to {length} tokens is refused"
            self._live[request] = self._after(before, line, "refused rollbacks")
            return
        if not 0 <= kept <= length:
            rule = "A rollback keeps no more tokens than it is asked to."
            raise self._failure(f"asked to keep {length} tokens of {request}, it kept {kept}", rule)
        line = f"{request} is rolled back from {len(before.tokens)} tokens to {kept}"
        self._live[request] = self._after(
            replace(before, tokens=before.tokens[:kept]), line, "rollbacks"
        )
        if not kept:
            self._apply(Free(request))

    def _fork(self, request: str, child: str) -> None:
        try:
            self._engine.fork(request, child)
        except PoolFull:
            self._require_full({child: self._length(request)})
            return
        forked = self._after(self._live[request], f"{child} is forked from {request}", "forks")
        self._live |= dict.fromkeys((request, child), forked)

    def _restore(self, request: str, name: str) -> None:
        saved = self._saved[name]
        try:
            self._engine.restore(request, name)
        except PoolFull:
            self._require_full({request: len(saved.tokens)})
            self._live.pop(request, None)
            return
        self._live[request] = self._after(saved, f"{name} is restored as {request}", "restores")

    def _require_full(self, wanted: dict[str, int]) -> None:
        room, lengths = self.room, {n: self._length(n) for n in self._live} | wanted
        total, longest = sum(lengths.values()), max(wanted.values())
        if total <= room.cache_tokens and longest <= room.max_len:
            needed = f"{total} tokens of {room.cache_tokens}, and {longest} of {room.max_len}"
            raise self._failure(
                f"it is full, though it would hold {needed} in one request", _HAS_ROOM
            )

    def _length(self, request: str) -> int:
        return len(self._live.get(request, History()).tokens)

    def _after(self, history: History, line: str, *behaviours: str) -> History:
        return history.after(f"event {self._number}: {line}", *behaviours)

    def _mark_all(self, line: str, behaviour: str) -> None:
        self._live |= {name: self._after(h, line, behaviour) for name, h in self._live.items()}

    def _failure(
        self, difference: str, rule: str, story: tuple[str, ...] = (), checker: str = ""
    ) -> Mismatch:
        subject = f"event {self._number}"
        return Mismatch(Finding("forward", subject, difference, rule, story, checker))
