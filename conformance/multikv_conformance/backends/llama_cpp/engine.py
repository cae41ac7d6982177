"""llama.cpp's library, called as llama-server calls it. It runs in a process of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, count
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from multikv_conformance.backends.llama_cpp.build import build, find_source
from multikv_conformance.backends.llama_cpp.choices import choices_of
from multikv_conformance.backends.llama_cpp.convert import convert
from multikv_conformance.backends.llama_cpp.library import (
    CacheType,
    Context,
    LlamaError,
    Model,
    Settings,
)
from multikv_contract import Chunk, PoolFull, RollbackTooFar
from multikv_contract.sequences import Room, Setup

_NO_SLOT = 1  # of llama_decode


@dataclass(frozen=True)
class _Saved:
    request: str
    tokens: tuple[int, ...]
    whole: bytes
    partial: bytes


class LlamaCpp:
    """The backend that `multikv serve` is given."""

    name = "llama.cpp"

    def __init__(self) -> None:
        self._source = find_source()
        self._shim = build(self._source)
        self._model = cache(lambda name: Model(self._shim, convert(self._source, name)))
        self._last: LlamaSequences | None = None

    def sequences(self, folder: Path, setup: Setup) -> "LlamaSequences":
        if self._last:
            self._last.close()
        self._last = LlamaSequences(self._model(folder.name), setup)
        return self._last


class LlamaSequences:
    def __init__(self, model: Model, setup: Setup) -> None:
        self._choices = choices = choices_of(setup)
        kind, *flash = choices.cache.split()
        self._settings = Settings(
            cells=setup.cache_tokens,
            sequences=setup.max_requests,
            rollback_depth=setup.draft_tokens,
            unified=choices.unified,
            micro_batch=choices.micro_batch,
            swa_full=choices.swa_full,
            key_type=cast(CacheType, kind),
            value_type=cast(CacheType, kind),
            flash_attention=bool(flash),
        )
        self._context = context = Context(model, self._settings)
        self.room = Room(
            cache_tokens=context.cells,
            max_len=context.cells_per_sequence,
            step_tokens=context.batch,
            draft_tokens=context.rollback_depth,
            narrow=kind != "f32",
        )
        self._ids: dict[str, int] = {}
        self._tokens: dict[str, tuple[int, ...]] = {}
        self._drafts: dict[str, int] = {}  # of the last step
        self._saved: dict[str, _Saved] = {}

    def step(self, chunks: Sequence[Chunk]) -> list[NDArray[np.float32]]:
        ids = self._with_ids(*(chunk.request for chunk in chunks))
        pasts = [self._tokens.get(chunk.request, ()) for chunk in chunks]
        wanted = [len(c.tokens) if self._choices.all_logits else c.drafts + 1 for c in chunks]
        pieces = zip(chunks, pasts, strict=True)
        logits = self._context.decode(
            [(ids[c.request], len(p), c.tokens) for c, p in pieces], wanted
        )
        if isinstance(logits, int):
            kind = PoolFull if logits == _NO_SLOT else LlamaError
            raise kind(f"llama_decode returned {logits}")
        self._ids, self._drafts = ids, {chunk.request: chunk.drafts for chunk in chunks}
        self._tokens |= {c.request: past + c.tokens for c, past in zip(chunks, pasts, strict=True)}
        return np.split(logits, list(accumulate(wanted))[:-1])

    def rollback(self, request: str, length: int) -> int:
        """Rejected drafts are simply removed. To go further, a caller asks what is still there."""
        context, tokens = self._context, self._tokens[request]
        are_drafts = len(tokens) - length <= self._drafts.pop(request, 0)
        window = context.model.n_swa
        if (
            window
            and not are_drafts
            and context.pos_min(self._ids[request]) > max(0, length - window)
        ):
            raise RollbackTooFar("llama_memory_seq_pos_min is inside the window")
        if not context.seq_rm(self._ids[request], length):
            raise RollbackTooFar("llama_memory_seq_rm returned false")
        self._tokens[request] = tokens[:length]
        return length

    def fork(self, request: str, child: str) -> None:
        self._ids = self._with_ids(child)
        self._context.seq_cp(self._ids[request], self._ids[child])
        self._tokens[child] = self._tokens[request]

    def save(self, request: str, name: str) -> None:
        states = [self._context.save_sequence(self._ids[request], part) for part in (False, True)]
        _require(all(states), "llama_state_seq_get_data_ext")
        self._saved[name] = _Saved(request, self._tokens[request], *states)

    def restore(self, request: str, name: str) -> None:
        context, saved = self._context, self._saved[name]
        length = len(saved.tokens)
        has_partial = context.model.has_states or context.model.n_swa > 0
        is_own_past = (
            request == saved.request and self._tokens.get(request, ())[:length] == saved.tokens
        )
        partial = self._choices.checkpoints and has_partial and is_own_past
        self._ids = self._with_ids(request)
        self._tokens[request] = saved.tokens
        self._drafts.pop(request, None)
        state = saved.partial if partial else saved.whole
        if context.restore_sequence(self._ids[request], state, partial) != len(state):
            self.free(request)
            raise PoolFull("llama_state_seq_set_data_ext failed")
        if partial:
            _require(context.seq_rm(self._ids[request], length), "llama_memory_seq_rm")

    def reload(self) -> None:
        state = self._context.save()
        self.close()
        self._context, self._drafts = Context(self._context.model, self._settings), {}
        _require(self._context.restore(state) == len(state) > 0, "llama_state_set_data")

    def free(self, request: str) -> None:
        _require(self._context.seq_rm(self._ids.pop(request)), "llama_memory_seq_rm")
        del self._tokens[request]
        self._drafts.pop(request, None)

    def close(self) -> None:
        self._context.close()

    def _with_ids(self, *requests: str) -> dict[str, int]:
        """A new request takes the lowest sequence id that is free."""
        ids = dict(self._ids)
        for request in requests:
            ids.setdefault(request, next(n for n in count() if n not in ids.values()))
        return ids


def _require(succeeded: bool, call: str) -> None:
    if not succeeded:
        raise LlamaError(f"{call} failed")
