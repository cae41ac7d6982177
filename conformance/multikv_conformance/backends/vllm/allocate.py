"""The allocate level: request events go to vLLM's `KVCacheManager` as its scheduler sends them.

Nothing here corrects an answer. `judges.allocate.Scheduled` says which events arrive.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from multikv_conformance.backends.vllm.engine import Engine
from multikv_conformance.backends.vllm.known import check_drafts, check_hit
from multikv_conformance.backends.vllm.split import prefill_stop
from multikv_conformance.backends.vllm.states import Move, RunningState
from multikv_contract import (
    Chunk,
    Copy,
    Group,
    GroupId,
    Options,
    Plan,
    PoolFull,
    Step,
    UnknownRequest,
    Unsupported,
)

# Limits that vLLM states in an assertion: words of its message, and the reason for the skip.
_LIMITS = {
    "not compatible with chunked local": "vLLM caches no prefix of chunks beside other block sizes",
    "at least one cacheable group": "vLLM caches no prefix of rings alone",
}
_UNSAMPLED = 0  # stands for the sampled token that a preempted request has, and events leave out


@dataclass
class _Tracked:
    """vLLM's `Request`, and what its scheduler and model runner know besides."""

    request: Any
    length: int = 0  # without drafts
    drafts: tuple[int, ...] = ()
    waiting: bool = True
    states: dict[int, RunningState] = field(default_factory=dict)

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(self.request.all_token_ids[: self.length])


class VllmAllocator:
    """An admitted request waits, holding nothing, until its first step."""

    def __init__(self, vllm: Any, plan: Plan, options: Options, *, strict: bool) -> None:
        with _stated_limits():
            self._engine = Engine(vllm, plan, options)
        self._blocks, self._groups, self._strict = self._engine.blocks, plan.groups, strict
        self._splits = options.prefix_caching and any(g.keep == "state" for g in plan.groups)
        self._requests: dict[str, _Tracked] = {}
        self._copies: list[Copy] = []  # made since the last step, so the next one lists them

    def admit(self, request: str, prompt: Sequence[int]) -> int:
        return self._enqueue(request, tuple(prompt), len(prompt))

    def resume(self, request: str) -> int:
        known = self._known(request)
        tokens = (*known.tokens, _UNSAMPLED)
        return self._enqueue(request, tokens, min(len(tokens), known.request.num_prompt_tokens))

    def next_pass(self, chunk: Chunk) -> int:
        """Drafts follow a single token, and a prefill stops where a state is to be cached."""
        known, certain = self._known(chunk.request), len(chunk.tokens) - chunk.drafts
        if chunk.drafts and certain == 1:
            self._tell(known, chunk.tokens[:1], last=True)
            return len(chunk.tokens)
        tokens = chunk.tokens[: certain - bool(chunk.drafts)]
        self._tell(known, tokens, last=False)
        if not self._splits:
            return len(tokens)
        start = known.length
        return prefill_stop(self._engine, known.request, start, start + len(tokens)) - start

    def step(self, chunks: Sequence[Chunk]) -> Step:
        if len(chunks) != 1 or self.next_pass(chunks[0]) != len(chunks[0].tokens):
            raise Unsupported("vLLM's scheduler would not run this batch as one pass")
        known, (chunk,) = self._known(chunks[0].request), chunks
        start, end = known.length, known.length + len(chunk.tokens)
        if not self._strict:
            for group in self._groups:
                check_drafts(group, self._engine.options, chunk.drafts)
        self._allocate(known, len(chunk.tokens))
        known.length = end - chunk.drafts
        known.drafts = chunk.tokens[len(chunk.tokens) - chunk.drafts :]
        tables, slots = [], []
        for number, table in enumerate(self._blocks.get_block_ids(chunk.request)):
            if state := known.states.get(number):
                self._copy(number, state.advance(table, end))
                tables.append(np.array([state.row(table)], np.int32))
                slots.append(np.array(state.slots(table, start, known.length, end), np.int64))
            else:
                tables.append(np.array([table], np.int32))
                slots.append(np.array(_slots(self._groups[number], table, start, end), np.int64))
        copies, self._copies = self._copies, []
        self._accept(known, 0)
        return Step([start], [end], tables, slots, copies)

    def rollback(self, request: str, tokens: int) -> None:
        known = self._known(request)
        accepted, known.drafts = known.drafts[: len(known.drafts) - tokens], ()
        if accepted:
            known.request.append_output_token_ids(list(accepted))
            known.length += len(accepted)
            self._accept(known, len(accepted))

    def fork(self, request: str, child: str) -> None:
        raise Unsupported("vLLM has no fork: its parallel samples are separate requests")

    def preempt(self, request: str) -> None:
        self._blocks.free(self._known(request).request)

    def free(self, request: str) -> None:
        finished = self._known(request).request
        finished.status = self._engine.vllm.RequestStatus.FINISHED_STOPPED
        self._blocks.free(finished)
        del self._requests[request]

    def block_table(self, request: str, group: GroupId) -> list[int]:
        table: list[int] = self._blocks.get_block_ids(request)[group.value]
        state = self._known(request).states.get(group.value)
        return state.row(table) if state else table

    def num_free_blocks(self, group: GroupId) -> int:
        return int(self._blocks.block_pool.get_num_free_blocks())

    def _known(self, request: str) -> _Tracked:
        if request not in self._requests:
            raise UnknownRequest(f"{request!r} was never admitted, or is already freed")
        return self._requests[request]

    def _enqueue(self, name: str, tokens: tuple[int, ...], prompt_length: int) -> int:
        request = self._engine.request(name, tokens, prompt_length)
        with _stated_limits():
            found, hit, request.shared_prefix_boundary = self._blocks.get_computed_blocks(request)
        if not self._strict:
            for group, table in zip(self._groups, found.get_block_ids(), strict=True):
                check_hit(group, table, hit)
        self._requests[name] = known = _Tracked(request, hit)
        for number, group in enumerate(self._groups):
            if group.keep == "state":
                known.states[number] = RunningState(self._engine, group.block_tokens, hit)
        return known.length

    def _tell(self, known: _Tracked, following: tuple[int, ...], *, last: bool) -> None:
        """Makes the request go on with these tokens, and end there if they are the `last`.

        One token past the prompt is a sampled one. Anything else that the request did not expect
        is a longer prompt, as vLLM makes of a streaming update.
        """
        old, tokens = known.request, known.tokens + following
        if tuple(old.all_token_ids[: None if last else len(tokens)]) == tokens:
            return
        sampled = len(following) == 1 and known.length >= old.num_prompt_tokens
        prompt_length = old.num_prompt_tokens if sampled else len(tokens)
        known.request = self._engine.request(old.request_id, tokens, prompt_length)
        for name in ("status", "num_computed_tokens", "shared_prefix_boundary"):
            setattr(known.request, name, getattr(old, name))

    def _allocate(self, known: _Tracked, tokens: int) -> None:
        request, admission = known.request, {}
        self._blocks.new_step_starts()
        if known.waiting:
            found, hit, _ = self._blocks.get_computed_blocks(request)
            if hit > known.length:  # more was cached since the request was told its hit
                found, hit, _ = self._blocks.get_computed_blocks(request, known.length)
            if hit < known.length:
                raise Unsupported("a hit was evicted while its request waited in vLLM's queue")
            admission = {
                "num_new_computed_tokens": hit,
                "new_computed_blocks": found,
                "full_sequence_must_fit": True,
            }
        if self._blocks.allocate_slots(request, tokens, **admission) is None:
            raise PoolFull(f"vLLM has too few free blocks for {request.request_id!r}")
        request.status, known.waiting = self._engine.vllm.RequestStatus.RUNNING, False
        copies, retained = self._blocks.take_kv_cache_block_copies()
        tables = self._blocks.get_block_ids(request.request_id)
        for source, target in copies:
            (group,) = (n for n, table in enumerate(tables) if source in table or target in table)
            self._copy(group, [(source, target)])
        self._blocks.block_pool.free_blocks(retained)

    def _accept(self, known: _Tracked, drafts: int) -> None:
        """What follows a pass: the model runner's state copies, and the scheduler's caching."""
        request = known.request
        tables = self._blocks.get_block_ids(request.request_id)
        for number, state in known.states.items():
            self._copy(number, state.accept(tables[number], drafts))
        request.num_computed_tokens = known.length
        if known.length == request.num_tokens:
            self._blocks.cache_blocks(request, known.length)

    def _copy(self, group: int, moves: list[Move]) -> None:
        self._copies += [Copy(GroupId(group), source, target) for source, target in moves]


def _slots(group: Group, table: list[int], start: int, end: int) -> list[int]:
    """A token in the null block has no slot. A ring takes the pass's last tokens."""
    size, slots = group.block_tokens, []
    for position in range(start, end):
        if group.keep == "ring":
            block = table[0] if position >= end - size else 0
        else:
            block = table[position // size]
        slots.append(block and block * size + position % size)
    return slots


@contextmanager
def _stated_limits() -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        for words, reason in _LIMITS.items():
            if words in str(error):
                raise Unsupported(reason) from None
        raise
