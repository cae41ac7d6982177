"""The ways in which llama.cpp is known to fail, and how a caller avoids each. See docs/found.md."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, cast

from multikv_conformance.backends.candidate import Start, Workaround
from multikv_conformance.backends.llama_cpp.choices import choices_of
from multikv_conformance.verdict.finding import Finding
from multikv_contract import Batch, Chunk, Fork, Free, RollbackTooFar, Unsupported
from multikv_contract.sequences import Event, Reload, Restore, Save, SequenceCase, Sequences, Setup
from multikv_models.checkpoints import CHECKPOINTS
from multikv_reference.sizes import retention

KINDS = {
    "window-purged-by-dry-run": "a batch's dry run purges window rows that it still needs",
    "fork-after-rollback": "a fork after a rollback gets the state of the rejected drafts",
    "rollback-after-cells-moved": "a state moves to another cell without its snapshots",
    "rollback-refused": "a state that has moved to another cell cannot roll its drafts back",
    "queued-copy": "a fork between streams is only queued, and saves and restores overtake it",
    "copy-source-cleared": "on DeepSeek, a free zeroes the rows that a queued fork has yet to copy",
}


def workarounds(case: SequenceCase, finding: Finding) -> Iterator[tuple[str, list[Workaround]]]:
    """Each kind that the case could meet. One that needs two things has two ways round it."""
    aborts_after_fork = any("different rollback indices" in line for line in finding.changes)
    if finding.checker not in ("logits", "drafts") and not aborts_after_fork:
        return
    keeps = {retention(cache)[0] for cache in CHECKPOINTS[case.checkpoint].topology.caches}
    if "window" in keeps:
        yield "window-purged-by-dry-run", [_in_micro_batches, _without_reused_cells]
    if case.setup.draft_tokens and ("state" in keeps or _is_deepseek(case)):
        yield "fork-after-rollback", [partial(_called_by, _ForksNoRollback)]
    if case.setup.draft_tokens and "state" in keeps:
        kind = "rollback-refused" if finding.checker == "drafts" else "rollback-after-cells-moved"
        yield kind, [_without_moved_drafts]
    if _has_streams(case) and _overtaken(_moves_bytes, case):
        yield "queued-copy", [partial(_without_forks, _moves_bytes)]
    if _is_deepseek(case) and _overtaken(_ends_source, case):
        yield "copy-source-cleared", [partial(_without_forks, _ends_source)]


def _is_deepseek(case: SequenceCase) -> bool:
    return bool(CHECKPOINTS[case.checkpoint].config["model_type"] == "deepseek_v4")


def _has_streams(case: SequenceCase) -> bool:
    return not choices_of(case.setup).unified or _is_deepseek(case)


def _in_micro_batches(case: SequenceCase, start: Start) -> tuple[SequenceCase, Start]:
    """No batch is split, so no dry run goes further than what is then computed."""
    size = choices_of(case.setup).micro_batch

    def split(_: int, event: Event) -> Iterator[Event]:
        if not isinstance(event, Batch):
            yield event
        for chunk in event.chunks if isinstance(event, Batch) else ():
            for at in range(0, len(chunk.tokens), size):
                yield Batch((replace(chunk, tokens=chunk.tokens[at : at + size]),))

    return _rewritten(case, split), start


def _without_reused_cells(case: SequenceCase, start: Start) -> tuple[SequenceCase, Start]:
    """The cache is large, and before each step every request is saved and restored.

    That drops the rows outside the windows, and packs the others before the free cells.
    """
    names: dict[str, None] = {}

    def packed(number: int, event: Event) -> Iterator[Event]:
        if isinstance(event, Batch):
            yield from (Save(name, f"{name} at {number}") for name in names)
            yield from map(Free, names)
            yield from (Restore(name, f"{name} at {number}") for name in names)
            names.update(dict.fromkeys(chunk.request for chunk in event.chunks))
        elif isinstance(event, Fork | Restore):
            names[event.child if isinstance(event, Fork) else event.request] = None
        yield event

    setup = replace(case.setup, settings=case.setup.settings | {"swa_full": True})
    case = _rewritten(replace(case, setup=setup), packed)
    return _without_forks(_moves_bytes, case, start) if _has_streams(case) else (case, start)


def _moves_bytes(_: Fork, later: Event) -> bool:
    return isinstance(later, Save | Restore | Reload)


def _ends_source(fork: Fork, later: Event) -> bool:
    return later == Free(fork.request) or (isinstance(later, Fork) and later.child == fork.request)


def _overtaken(by: Callable[[Fork, Event], bool], case: SequenceCase) -> dict[int, Fork]:
    """The forks that such an event follows before the next step."""
    forks = {}
    for number, event in enumerate(case.events):
        later = takewhile(lambda each: not isinstance(each, Batch), case.events[number:])
        if isinstance(event, Fork) and any(by(event, each) for each in later):
            forks[number] = event
    return forks


def _without_forks(
    overtaken_by: Callable[[Fork, Event], bool], case: SequenceCase, start: Start
) -> tuple[SequenceCase, Start]:
    forks = _overtaken(overtaken_by, case)
    return _rewritten(case, lambda n, e: [Free(forks[n].child) if n in forks else e]), start


def _without_moved_drafts(case: SequenceCase, start: Start) -> tuple[SequenceCase, Start]:
    """A step of two other requests can move a state, so drafts are verified after it, alone."""

    def apart(_: int, event: Event) -> list[Event]:
        if not isinstance(event, Batch) or len(event.chunks) < 3:
            return [event]
        plain = tuple(chunk for chunk in event.chunks if not chunk.drafts)
        return [Batch(plain), *(Batch((chunk,)) for chunk in event.chunks if chunk.drafts)]

    return _called_by(_KeepsMovedStates, _rewritten(case, apart), start)


def _rewritten(case: SequenceCase, new: Callable[[int, Event], Iterable[Event]]) -> SequenceCase:
    return replace(case, events=tuple(e for pair in enumerate(case.events) for e in new(*pair)))


class _Caller:
    """Passes every event on. `marked` are the requests that the fault could now reach."""

    def __init__(self, engine: Sequences) -> None:
        self.engine, self.marked = engine, set[str]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)


class _ForksNoRollback(_Caller):
    """A request that was rolled back is not forked until it has run again."""

    def step(self, chunks: Sequence[Chunk]) -> object:
        logits = self.engine.step(chunks)
        self.marked -= {chunk.request for chunk in chunks}
        return logits

    def rollback(self, request: str, length: int) -> int:
        kept = self.engine.rollback(request, length)
        self.marked.add(request)
        return kept

    def fork(self, request: str, child: str) -> None:
        if request in self.marked:
            raise Unsupported("its rollback is pending")
        self.engine.fork(request, child)


class _KeepsMovedStates(_Caller):
    """A state that may have moved is not rolled back until it has run again."""

    def __init__(self, engine: Sequences) -> None:
        super().__init__(engine)
        self._stepped = set[str]()

    def step(self, chunks: Sequence[Chunk]) -> object:
        logits, names = self.engine.step(chunks), {chunk.request for chunk in chunks}
        self._stepped |= names
        self.marked = self.marked - names | {r for r in self._stepped if len(names - {r}) > 1}
        return logits

    def rollback(self, request: str, length: int) -> int:
        if request in self.marked:
            raise RollbackTooFar("its state may have moved")
        return self.engine.rollback(request, length)


def _called_by(
    caller: type[_Caller], case: SequenceCase, start: Start
) -> tuple[SequenceCase, Start]:
    def started(setup: Setup) -> Sequences:
        return cast(Sequences, caller(start(setup)))

    return case, started
