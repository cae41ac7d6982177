"""The ways in which llama.cpp is known to fail, and how a caller avoids each. See docs/found.md."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

from multikv_conformance.backends.candidate import Start, Workaround
from multikv_conformance.backends.llama_cpp.choices import choices_of
from multikv_contract import Batch, Chunk, Fork, RollbackTooFar
from multikv_contract.sequences import Event, Reload, Restore, Save, SequenceCase, Sequences, Setup
from multikv_models.checkpoints import CHECKPOINTS
from multikv_reference.sizes import retention

REPRODUCERS = Path(__file__).parent / "reproducers"
KINDS = {
    "window-purged-by-dry-run": "a batch's dry run purges window rows that it still needs",
    "fork-after-rollback": "a fork after a rollback gets the state of the rejected drafts",
    "rollback-after-cells-moved": "a state moves to another cell without its snapshots",
    "queued-copy": "a fork between streams is only queued, and saves and restores overtake it",
}
_COPY = "(fork)"


def workarounds(case: SequenceCase) -> Iterator[tuple[str, list[Workaround]]]:
    """Each kind that the case could meet. The first needs two things, so there are two ways round."""
    keeps = {retention(cache)[0] for cache in CHECKPOINTS[case.checkpoint].topology.caches}
    if "window" in keeps:
        yield "window-purged-by-dry-run", [_in_micro_batches, _without_reused_cells]
    if "state" in keeps and case.setup.draft_tokens:
        yield "fork-after-rollback", [partial(_called_by, _ForksByCopy)]
        yield "rollback-after-cells-moved", [partial(_called_by, _KeepsMovedStates)]
    if _without_overtaken_forks(case, cast(Start, None))[0] != case:
        yield "queued-copy", [_without_overtaken_forks]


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
    """The cache is large, and a reload before each step drops the rows that have left the window."""
    setup = replace(case.setup, settings=case.setup.settings | {"swa_full": True})
    case = _rewritten(case, lambda _, event: [*[Reload()] * isinstance(event, Batch), event])
    return _without_overtaken_forks(replace(case, setup=setup), start)


def _without_overtaken_forks(case: SequenceCase, start: Start) -> tuple[SequenceCase, Start]:
    """A fork that a save or a restore follows before the next step is made by those two instead."""

    def copied(number: int, event: Event) -> list[Event]:
        later = takewhile(lambda each: not isinstance(each, Batch), case.events[number:])
        if isinstance(event, Fork) and any(isinstance(e, Save | Restore | Reload) for e in later):
            return [
                Save(event.request, f"{_COPY}{number}"),
                Restore(event.child, f"{_COPY}{number}"),
            ]
        return [event]

    return case if choices_of(case.setup).unified else _rewritten(case, copied), start


def _rewritten(case: SequenceCase, new: Callable[[int, Event], Iterable[Event]]) -> SequenceCase:
    return replace(case, events=tuple(e for pair in enumerate(case.events) for e in new(*pair)))


class _Caller:
    """Passes every event on. `marked` are the requests that the fault could now reach."""

    def __init__(self, engine: Sequences) -> None:
        self.engine, self.marked = engine, set[str]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)


class _ForksByCopy(_Caller):
    """A request that was rolled back, and has not run since, is saved and restored as its child."""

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
            self.engine.save(request, _COPY)
            self.engine.restore(child, _COPY)
        else:
            self.engine.fork(request, child)


class _KeepsMovedStates(_Caller):
    """Two other requests in a step can move a state. It is then not rolled back until it runs."""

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
