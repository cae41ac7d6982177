"""The named scenarios. Each is a short story about a few requests.

Their tokens are fixed, because a test asserts that on these tokens no top-k is a near tie.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import lcm
from typing import Any

from multikv_conformance.cases.script import LoggedAllocator, Script, text
from multikv_conformance.cases.topologies import MAX_LEN
from multikv_conformance.trace.play import play
from multikv_contract import (
    Abort,
    Batch,
    Fork,
    Free,
    Preempt,
    Resume,
    Rollback,
    Serving,
    Submit,
    Tick,
    Workload,
)
from multikv_contract.workload import Action
from multikv_reference.scheduler import ListScheduler

_MAIN, _OTHER, _THIRD, _WRONG = (text(number) for number in range(1, 5))


def _boundary(script: Script) -> int:
    """The last length up to 32 at which every group's block ends; 24 if there is none."""
    unit = lcm(*(group.block_tokens for group in script.plan.groups))
    return 32 // unit * unit or 24


def _scatter(script: Script) -> None:
    """Leaves the free blocks out of order, and dirty with other groups' bytes."""
    script.admit("x", _OTHER, 9)
    script.admit("y", _THIRD, 7)
    script.reach(x=9, y=7)
    script.do(Free("x"), Free("y"))


def whole_prefill(script: Script) -> None:
    _scatter(script)
    script.admit("a", _MAIN, 41)
    script.reach(a=41)


def chunked_prefill(script: Script) -> None:
    """Chunks end inside blocks, runs and windows. One is a single token, shorter than a history."""
    _scatter(script)
    script.admit("a", _MAIN, 41)
    for end in (2, 15, 16, 41):
        script.reach(a=end)


def decode(script: Script) -> None:
    _scatter(script)
    script.admit("a", _MAIN, 29)
    for end in range(29, 35):
        script.reach(a=end)


def ragged(script: Script) -> None:
    """A decode, a chunk, a whole prompt and a prompt of one token in one batch."""
    script.admit("x", _THIRD, 7)
    script.admit("a", _MAIN, 31)
    script.admit("b", _OTHER, 26)
    script.reach(x=7, a=31, b=5)
    script.do(Free("x"))
    script.admit("c", _THIRD, 9)
    script.admit("d", _WRONG, 1)
    script.reach(d=1, b=26, a=32, c=9)
    script.reach(a=33, c=10, d=2, b=27)


def prefix_hit(script: Script) -> None:
    """Two requests start on the blocks of one that has ended, and go different ways."""
    shared = _boundary(script)
    script.admit("a", _MAIN, shared + 5)
    script.reach(a=shared)
    script.reach(a=shared + 5)
    script.do(Free("a"))
    script.admit("b", _MAIN[: shared + 1] + _OTHER, shared + 6)
    script.admit("c", _MAIN, shared + 1)
    script.reach(b=shared + 6, c=shared + 1)


def snapshot(script: Script) -> None:
    """The hit ends inside a chunk of the first request, where only a snapshot has its state."""
    shared = _boundary(script)
    script.admit("a", _MAIN, shared + 3)
    script.reach(a=shared + 3)
    script.admit("b", _MAIN[: shared + 1] + _OTHER, shared + 4)
    script.reach(b=shared + 4, a=shared + 4)


def eviction(script: Script) -> None:
    """In a pool for one request, a second evicts the first one's blocks before it returns."""
    for request, says, end in (("a", _MAIN, 33), ("b", _OTHER, MAX_LEN), ("c", _MAIN, 34)):
        script.admit(request, says, end)
        script.reach(**{request: _boundary(script)})
        script.reach(**{request: end})
        script.do(Free(request))


def fork(script: Script) -> None:
    """Three requests share a half-filled block, a ring and a state, and each writes its own."""
    script.admit("a", _MAIN, 23)
    script.reach(a=23)
    script.do(Fork("a", "b"), Fork("a", "c"))
    script.texts |= {"b": _MAIN[:23] + _OTHER, "c": _MAIN[:23] + _THIRD}
    script.reach(b=26, a=24)
    script.reach(c=25, a=25, b=27)


def preemption(script: Script) -> None:
    """While a request is out, another dirties its blocks. It comes back on a hit and a replay."""
    shared = _boundary(script)
    script.admit("a", _MAIN, shared + 3)
    script.reach(a=shared)
    script.reach(a=shared + 3)
    script.do(Preempt("a"))
    script.admit("b", _OTHER, 6)
    script.reach(b=6)
    script.do(Resume("a"))
    script.reach(a=shared + 4, b=7)


def rollback(script: Script) -> None:
    """Some, none and all of the drafts are accepted. Rejected ones ended runs and blocks."""
    script.admit("a", _MAIN, 22)
    script.do(Batch((script.chunk("a", 22, _MAIN[22:23] + _WRONG[:2]),)), Rollback("a", 2))
    script.admit("b", _OTHER, 3)
    script.do(Batch((script.chunk("b", 3), script.chunk("a", 30, _WRONG[:3]))), Rollback("a", 3))
    script.do(Batch((script.chunk("a", 31, _MAIN[31:33]),)), Rollback("a", 0))
    script.reach(a=34, b=4)


def short(script: Script) -> None:
    """The least that continues every cache, for where tokens are dear."""
    script.admit("a", _MAIN, 9)
    script.admit("b", _OTHER, 2)
    script.reach(a=7)
    script.reach(b=2, a=9)


def mixed(script: Script) -> None:
    """A little of everything, for the packings and models that run only one scenario."""
    shared = _boundary(script)
    script.admit("x", _THIRD, 3)
    script.admit("a", _MAIN, shared)
    script.reach(x=3, a=shared)
    script.do(Free("x"))
    script.admit("b", _MAIN[: shared + 1] + _OTHER, shared + 2)
    script.admit("d", _WRONG, 1)
    drafts = _MAIN[shared + 1 : shared + 2] + _WRONG[:2]
    chunks = (
        script.chunk("d", 1),
        script.chunk("a", shared + 1, drafts),
        script.chunk("b", shared + 2),
    )
    script.do(Batch(chunks), Rollback("a", 2), Fork("a", "c"), Preempt("d"), Resume("d"))
    script.texts["c"] = _MAIN[: shared + 2] + _THIRD
    script.reach(c=shared + 4, a=shared + 5, d=2)


def scheduled(script: Script) -> None:
    """What the reference's scheduler makes of four clients, with two steps in flight."""
    shared = _boundary(script)
    texts = {"a": _MAIN, "b": _OTHER, "c": _MAIN, "d": _THIRD}
    lengths = {"a": shared + 1, "b": 26, "c": shared + 5, "d": 5}
    a, b, c, d = (Submit(n, texts[n][:end], texts[n][end:][:4]) for n, end in lengths.items())
    ticks = [Tick(accept=(1, 0))] * 3
    actions: tuple[Action, ...] = (a, *ticks, c, b, d, *ticks, Abort("d"))
    workload = Workload(serving=Serving(steps_in_flight=2, lookahead=1), actions=actions)
    allocator = LoggedAllocator(script.plan, script.options)
    list(play(ListScheduler(allocator, script.plan, script.options, workload.serving), workload))
    for event in allocator.events:
        script.attempt(event)


@dataclass(frozen=True)
class Scenario:
    """The pool holds `requests` requests of `MAX_LEN` tokens."""

    write: Callable[[Script], None]
    options: Mapping[str, Any] = field(default_factory=dict)
    requests: int = 4


_REUSE = {"prefix_caching": True}
SCENARIOS = {
    "whole-prefill": Scenario(whole_prefill),
    "chunked-prefill": Scenario(chunked_prefill),
    "decode": Scenario(decode),
    "ragged": Scenario(ragged),
    "prefix-hit": Scenario(prefix_hit, _REUSE),
    "snapshot": Scenario(snapshot, _REUSE | {"checkpoint_blocks": 1}),
    "eviction": Scenario(eviction, _REUSE | {"step_tokens": 32}, requests=1),
    "fork": Scenario(fork),
    "preemption": Scenario(preemption, _REUSE),
    "rollback": Scenario(rollback, {"draft_tokens": 3}),
    "short": Scenario(short),
    "scheduled": Scenario(scheduled, _REUSE | {"step_tokens": 32, "draft_tokens": 2}, requests=1),
    "mixed": Scenario(mixed, _REUSE | {"draft_tokens": 3}),
}
