"""Scenarios at an allocator's limits: full pools, near misses, turnover and refused events.

No model runs them, so their tokens are free to change.
"""

from itertools import product
from math import lcm

from multikv_conformance.cases.scenarios import Scenario
from multikv_conformance.cases.script import Script, text
from multikv_conformance.cases.topologies import MAX_LEN
from multikv_contract import Admit, Batch, Chunk, Event, Fork, Free, Preempt, Resume, Rollback

_STEP, _DRAFTS = 8, 3


def _grow(script: Script, request: str, end: int) -> None:
    while script.length(request) < end:
        script.reach(**{request: min(script.length(request) + _STEP, end)})


def crowding(script: Script) -> None:
    """Three requests and a fork outgrow a pool for one. Each refusal preempts the youngest."""
    script.texts |= {name: text(number) for number, name in enumerate("abc", start=5)}
    running = [name for name in "abc" if script.attempt(Admit(name, script.texts[name]))]
    script.reach(a=3)
    script.do(Fork("a", "d"))
    script.texts["d"] = text(5)[:3] + text(8)[3:]
    running.insert(1, "d")
    waiting = []
    while script.length("a") < MAX_LEN and running:
        ends = {name: min(script.length(name) + 5, MAX_LEN) for name in running}
        if not script.attempt(Batch(tuple(script.chunk(*pair) for pair in ends.items()))):
            if script.attempt(Admit("e", text(9))):
                script.do(Free("e"))
            waiting.append(running.pop())
            script.do(Preempt(waiting[-1]))
    for name in waiting:
        script.attempt(Resume(name))
    script.do(Free("a"))
    for name in waiting:
        script.attempt(Resume(name))


def fading(script: Script) -> None:
    """What a long request has left behind is evicted bit by bit. Its later blocks still hit."""
    script.admit("a", text(5), MAX_LEN)
    _grow(script, "a", MAX_LEN)
    script.admit("b", text(6), 1)
    while script.attempt(Batch((script.chunk("b", script.length("b") + _STEP),))):
        if script.attempt(Admit("c", text(5))):
            script.do(Free("c"))


def near_misses(script: Script) -> None:
    """Prompts that differ from a cached one in a single token, or in how their digits divide."""
    unit = min(lcm(2, *(group.block_tokens for group in script.plan.groups)), MAX_LEN // 2)
    known = (1, 23, *text(5)[2:])
    script.admit("a", known, 2 * unit)
    for end in (unit, 2 * unit):
        _grow(script, "a", end)
    script.do(Free("a"))
    others = [(*known[:at], known[at] + 256, *known[at + 1 :]) for at in range(2 * unit)]
    for says in (
        *others,
        (12, 3, *known[2:]),
        (23, 1, *known[2:]),
        known[unit:],
        known[:unit],
        known,
    ):
        script.do(Admit("b", says[: 2 * unit + 1]), Free("b"))
    for says in (others[unit - 1], known):  # the same second half after another first half
        script.admit("b", says, unit + 1)
        _grow(script, "b", unit)
        _grow(script, "b", 2 * unit)
        script.do(Preempt("b"), Resume("b"), Free("b"))
    script.admit("b", known, 2)  # a draft that would complete the hit is dropped
    _grow(script, "b", 2 * unit - 2)
    script.do(Batch((script.chunk("b", 2 * unit - 1, known[2 * unit - 1 : 2 * unit]),)))
    script.do(Preempt("b"), Resume("b"))


def turnover(script: Script) -> None:
    """Requests come and go beside one that stays, under one name and with other fates of drafts."""
    script.admit("a", text(5), 2)
    for number, rejected in enumerate((0, 2, 1, 3)):
        script.admit("b", text(6 + number), 2)
        script.do(Batch((script.chunk("b", 2, text(6 + number)[2 : 2 + _DRAFTS]),)))
        script.do(Rollback("b", rejected))
        _grow(script, "b", 22 - 5 * number)
        _grow(script, "a", 7 * (number + 1))
        if number % 2:
            script.do(Batch((script.chunk("b", script.length("b") + 1, (0,)),)), Preempt("b"))
            script.do(Resume("b"))
        script.do(Free("b"))


def neighbours(script: Script) -> None:
    """A copy goes to the blocks just before live ones, which a write past its page would spoil."""
    script.admit("x", text(6), 1)
    script.admit("a", text(5), 3)
    script.reach(x=1, a=3)
    script.do(Free("x"), Fork("a", "b"))
    script.texts["b"] = text(5)[:3] + text(7)
    script.reach(b=4, a=4)


def refusals(script: Script) -> None:
    """Every event in every state of a request, and every limit from both sides."""
    for name in ("running", "drafting", "preempted", "long"):
        script.admit(name, text(5), 2)
    script.do(Batch((script.chunk("drafting", 2, (0, 0)),)), Preempt("preempted"))
    _grow(script, "long", MAX_LEN - 2)
    events: list[Event] = [Batch(()), Batch((Chunk("running", (1,)),) * 2)]
    for name in ("unknown", "preempted", "drafting"):
        events += [Batch((Chunk(name, (1,)),)), Fork(name, "child"), Fork(name, "long")]
        events += [Batch((Chunk("running", (1,)), Chunk(name, ()))), Rollback(name, 3)]
    for name, size in product(("running", "unknown"), (0, MAX_LEN + 1)):
        events.append(Admit(name, (1,) * size))
    for size, drafts in ((0, 0), (_STEP + 1, 0), (2, 2), (_STEP, _DRAFTS + 1), (3, 0), (3, 2)):
        events.append(Batch((Chunk("long", (1,) * size, drafts),)))
    events += [Preempt("unknown"), Preempt("preempted"), Resume("unknown"), Resume("drafting")]
    events += [Free("unknown"), Fork("running", "preempted"), Admit("preempted", (1,))]
    events += [Rollback("running", 1), Rollback("running", 0), Resume("running")]
    events += [Batch((Chunk("long", (1, 1), 1),)), Rollback("drafting", 2), Rollback("drafting", 1)]
    events += [Admit("child", (1,) * MAX_LEN), Free("preempted"), Free("long"), Free("long")]
    for event in events:
        script.attempt(event)


_TIGHT = {"step_tokens": _STEP, "draft_tokens": _DRAFTS}
LIMITS = {
    "crowding": Scenario(crowding, _TIGHT | {"prefix_caching": True}, requests=1),
    "fading": Scenario(fading, _TIGHT | {"prefix_caching": True}, requests=2),
    "near-misses": Scenario(near_misses, _TIGHT | {"prefix_caching": True}),
    "turnover": Scenario(turnover, _TIGHT),
    "neighbours": Scenario(neighbours),
    "refusals": Scenario(refusals, _TIGHT),
}
