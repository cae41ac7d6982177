"""Generated workloads. Each turns on a few of the engine's abilities, and uses them heavily."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import lcm
from random import Random
from typing import Any, cast

from multikv_conformance.cases.generated import served_topology
from multikv_conformance.measures import Offer, memory_for, pools_of, underestimated_groups
from multikv_contract import (
    Abort,
    Case,
    Layout,
    Media,
    Options,
    Plan,
    Policy,
    Serving,
    StateCache,
    Submit,
    Tick,
    Topology,
    Turn,
    Workload,
)
from multikv_contract.workload import Action

_STOP, _WORDS = 1, range(2, 10)
_NAMES = (None, "x", "y")  # of adapters, salts and media alike, for keys that confuse them
_MEDIA = {"x": 5, "y": 5, "z": 2, "w": 2, "u": 1, "v": 1}  # and their lengths
_ALIKE = dict(zip("xyzwuv", "yxwzvu", strict=True))
_ATTACHED = ("", "x", "x", "y", "z", "xy", "xz", "xx", "uz", "wu", "uv", "vuu")
_UNRELATED = ("new", "short", "level")
_ROOMY = 2**40


@dataclass(frozen=True, kw_only=True)
class Style:
    """What a workload draws from. Its pool holds so many `requests` of `max_len` tokens.

    `keeps` are generated topologies. A `pace` is the chance of another request in a tick; at 0
    each waits for the last answer. `rate` is the chance of using an ability.
    A step has one of so many `parts` of `max_len`. `transfers` is the chance of a connector, and
    `caching` that of prefix caching. One ability of the `focus` is always used. `block_tokens`
    replaces every cache's own, and `span` every window's. A pool for one request has `spares` more
    blocks. `tight` is the chance of each of the engine's tight settings. `opening` is the kind
    of the first prompt.
    """

    keeps: tuple[str, ...] = (
        *("all", "all", "all state", "all state", "all window", "all window", "all chunk"),
        *(
            "all all state",
            "all state ring",
            "all window state",
            "all window window",
            "window state",
        ),
    )
    requests: tuple[int, ...] = (1,)
    paces: tuple[float, ...] = (0.08, 0.25, 0.5, 0.85)
    prompts: tuple[str, ...] = ("stem", "stem", "cut", "new", "same", "next", "part", "near")
    outputs: tuple[str, ...] = ("one", "few", "edge", "some", "all")
    parts: tuple[int, ...] = (1, 2, 3, 5, 8, 12)
    lengths: tuple[int, ...] = (24, 33, 48, 64, 96)
    counts: range = range(3, 12)
    rate: float = 0.25
    transfers: float = 0.25
    focus: tuple[str, ...] = ()
    drafts: tuple[int, ...] = (0, 0, 1, 2, 3)
    caching: float = 0.9
    block_tokens: int | None = None
    span: int | None = None
    spares: tuple[int, ...] = (0, 1, 2, 3, 4, 6, 9)
    max_requests: tuple[int, ...] = (2, 4, 8, 8)
    tight: float = 0
    opening: str | None = None


_MIXED = Style(requests=(1, 1, 2, 3, 16))
_COLLIDING = Style(
    paces=(0.4, 0.85),
    prompts=("short", "short", "cut"),
    outputs=("some", "all"),
    counts=range(3, 8),
)
_REUSING = Style(
    requests=(4, 16, 16),
    paces=(0.15, 0.4),
    prompts=("stem",) * 8 + _MIXED.prompts,
    outputs=("one", "few"),
    rate=0.12,
)
# One request fills the pool. A group that stands alone has no other's blocks to hide behind.
_FILLING = Style(
    keeps=("state", "state", "state", "window", "window", "chunk", "all state", "all window"),
    prompts=("long", "long", "new", "same", "near"),
    outputs=("one", "few"),
    parts=(2, 2, 3, 3, 8),
    counts=range(3, 5),
    rate=0.12,
)
# A burst of transfers competes for the pool, and none of them can be preempted.
_TRANSFERRING = Style(
    keeps=("all", "all", "all", "all", "all window", "all state"),
    paces=(0.85, 0.97, 0.97),
    prompts=("half", "half", "half", "new", "cut"),
    outputs=("one", "one", "few"),
    lengths=(24, 33, 48),
    counts=range(6, 14),
    rate=0.15,
    transfers=1.0,
    focus=("load",),
)
# Each request goes on from an earlier answer, under the same identity or nearly.
_CONVERSING = Style(
    keeps=("all", "all", "all", "all window", "all state"),
    requests=(4, 16),
    paces=(0,),
    prompts=("next", "next", "next", "next", "part", "near", "short"),
    outputs=("edge",),
    parts=(1, 1, 3),
    counts=range(4, 9),
    rate=0.08,
    transfers=0.05,
    focus=("turns", "turns", "media", "media", "adapter", "salt"),
)
STYLES = (_MIXED, _MIXED, _COLLIDING, _REUSING, _FILLING, _FILLING, _TRANSFERRING, _CONVERSING)
# Part of a prefix is hit and the rest is loaded, while several groups evict each other's blocks.
TIERED = Style(
    keeps=("all all", "all window", "all state", "all all state", "all window window"),
    requests=(1, 1, 2),
    paces=(0, 0, 0.15),
    prompts=("stem", "stem", "next", "cut", "half"),
    outputs=("one", "few"),
    counts=range(4, 9),
    rate=0.08,
    transfers=1.0,
    focus=("load",),
)


def served_case(
    random: Random,
    style: Style,
    topology: Topology | None,
    policies: Sequence[str],
    layouts: Sequence[str],
    offer: Offer,
) -> tuple[Case, Serving]:
    """A case with ample memory and no workload yet. Most settings keep the engine's default."""
    able, pick = offer.abilities, random.choice
    in_flight = pick((1, 2, 2, 3)) if "in_flight" in able else 1
    drafts = pick(style.drafts) if "drafts" in able else 0
    changed = pick((0.0, 0.1, 0.25, 0.5))
    serving = Serving(
        steps_in_flight=in_flight,
        max_requests=pick(style.max_requests),
        lookahead=pick((0, 1, drafts, drafts)) if drafts and "lookahead" in able else 0,
        transfers=bool({"load", "send"} & set(able)) and random.random() < style.transfers,
        priorities=random.random() < 0.5,
        settings={k: pick(v) for k, v in offer.settings.items() if v and random.random() < changed},
    )
    if style.tight:
        tight = {
            k: pick(v) for k, v in offer.tight_settings.items() if random.random() < style.tight
        }
        serving = replace(serving, settings=serving.settings | tight)
    max_len = pick(style.lengths)
    options = Options(
        policy=cast(Policy, "published" if "published" in policies else pick(policies)),
        layout=cast(Layout, pick([layouts[0], *(each for each in layouts if each != "layer")])),
        memory_bytes=_ROOMY,
        max_len=max_len,
        step_tokens=in_flight * max(5, pick([max_len // parts for parts in style.parts])),
        prefix_caching=random.random() < style.caching,
        draft_tokens=drafts,
        checkpoint_blocks=pick((0, 1, 1)),
    )
    topology = topology or served_topology(random, pick(style.keeps).split())
    if style.block_tokens:
        caches = (replace(c, block_tokens=style.block_tokens) for c in topology.caches)
        topology = replace(topology, caches=tuple(caches))
    if style.span:
        caches = (
            replace(c, span=style.span) if not isinstance(c, StateCache) and c.span else c
            for c in topology.caches
        )
        topology = replace(topology, caches=tuple(caches))
    return Case(topology=topology, options=options), serving


def with_workload(
    random: Random, style: Style, case: Case, plan: Plan, serving: Serving, offer: Offer
) -> Case:
    """The pool holds a single request of `max_len` tokens, or a few, or all."""
    requests = random.choice(style.requests)
    spare = random.choice(style.spares) if requests == 1 else 0
    spare += len(underestimated_groups(plan)) * sum(pool.need for pool in pools_of(plan))
    memory = memory_for(plan, requests) + spare * max(pool.block_bytes for pool in pools_of(plan))
    actions = tuple(_Clients(random, style, case.options, plan, serving, offer).actions())
    options = replace(case.options, memory_bytes=memory)
    return replace(case, options=options, workload=Workload(serving=serving, actions=actions))


class _Clients:
    """They share a system prompt, repeat each other, and go on from earlier answers."""

    def __init__(
        self,
        random: Random,
        style: Style,
        options: Options,
        plan: Plan,
        serving: Serving,
        offer: Offer,
    ) -> None:
        self._random, self._max_len, self._drafts = random, options.max_len, options.draft_tokens
        self._style, uses = style, [*offer.abilities, "abort", "stop", "fail"]
        self._uses = {use for use in uses if random.random() < style.rate}
        self._uses |= {random.choice(style.focus)} & set(uses) if style.focus else set()
        self._uses |= {"priority"} if serving.priorities else set()
        self._uses -= {"reset"} if serving.transfers else {"load", "send"}
        if serving.transfers:
            chances = {"load": 0.8, "send": 0.25, "abort": 0.5}
            self._uses |= {use for use in uses if random.random() < chances.get(use, 0)}
        self._local = random.choice((0.05, 0.33))  # the share of requests with nothing to load
        self._sizes = [group.block_tokens for group in plan.groups]
        self._sizes.append(lcm(*self._sizes))
        self._stem = self._words(self._length(options.max_len * 3 // 4))
        self._reloads = random.random() < 0.5  # every adapter is loaded under one name
        self._sent: list[Submit] = []

    def actions(self) -> Iterator[Action]:
        random, uses, style = self._random, self._uses, self._style
        pace, count = random.choice(style.paces), random.choice(style.counts)
        due, speed = 0, random.choice((0.03, 0.25))
        for now in range(200):
            while len(self._sent) < count and (now >= due or random.random() < pace):
                self._sent.append(self._submit(f"r{len(self._sent)}"))
                wait = sum(len(turn.output) + 3 for turn in self._sent[-1].answers())
                due = 200 if pace else now + wait
                yield self._sent[-1]
            if "abort" in uses and random.random() < 0.3 * max(pace, 0.1):
                yield Abort(random.choice(self._sent[-3:]).request)
            moving = [each.request for each in self._sent if each.remote or each.sends]
            yield Tick(
                accept=tuple(random.randint(0, self._drafts) for _ in range(2) if self._drafts),
                finish=tuple(name for name in moving if random.random() < speed),
                fail=tuple(name for name in moving if "fail" in uses and random.random() < speed),
                reset="reset" in uses and random.random() < 0.06,
            )
            if len(self._sent) == count and random.random() < 0.04:
                return

    def _submit(self, name: str) -> Submit:
        random, pick, style = self._random, self._random.choice, self._style
        kind = style.opening if style.opening and not self._sent else pick(style.prompts)
        earlier = pick((pick(self._sent), self._sent[-1])) if self._sent else None
        prompt = self._prompt(kind, earlier)[: self._max_len - 1]
        room, size = self._max_len - len(prompt), pick(self._sizes)
        lengths = {
            "one": 1,
            "few": random.randint(2, 9),
            "edge": max(1, size - len(prompt) % size + pick((-1, 0, 0, 1, 1, 2))),
            "some": random.randint(2, 30),
            "all": room,
        }
        length = min(room, lengths[pick(style.outputs)])
        weights, salt, media = self._identity(earlier if kind not in _UNRELATED else None, prompt)
        remote = pick((len(prompt), self._length(len(prompt))))
        choices: dict[str, dict[str, Any]] = {
            "stop": {"stop": _STOP},
            "adapter": {
                "adapter": weights,
                "adapter_name": "x" if weights and self._reloads else None,
            },
            "salt": {"salt": salt},
            "media": {"media": tuple(m for m in media if m.offset + m.length <= len(prompt))},
            "priority": {"priority": random.randint(0, 3)},
            "max_hit": {"max_hit": pick((None, None, 0, self._length(len(prompt)) - 1))},
            "load": {"remote": remote * (random.random() >= self._local)},
        }
        fields = {k: v for use in choices if use in self._uses for k, v in choices[use].items()}
        if "send" in self._uses and random.random() < 0.5:  # as a prefill or an offload does
            return Submit(name, prompt, _sampled(prompt, pick((1, length))), sends=True, **fields)
        request = Submit(name, prompt, _sampled(prompt, length), **fields)
        while "turns" in self._uses and random.random() < 0.5:
            last, more = request.answers()[-1], self._words(random.randint(1, 9))
            before = last.prompt + last.output[:-1] + more
            if len(before) + 6 <= self._max_len:
                turn = Turn(more, _sampled(before, random.randint(1, 6)))
                request = replace(request, turns=(*request.turns, turn))
        return request

    def _identity(
        self, earlier: Submit | None, prompt: tuple[int, ...]
    ) -> tuple[str | None, str | None, list[Media]]:
        """An adapter, a salt and media: mostly an earlier request's, with one change at most."""
        random, pick = self._random, self._random.choice
        if earlier is None or random.random() < 0.2:
            return pick(_NAMES), pick(_NAMES), self._media(0, len(prompt))
        adapter, salt, media = earlier.adapter, earlier.salt, list(earlier.media)
        changed = pick(("", "", "", "adapter", "salt", "media", "place"))
        if media and changed == "media":
            at = random.randrange(len(media))
            media[at] = replace(media[at], id=_ALIKE[media[at].id])
        elif changed == "place":
            media = [replace(each, offset=each.offset + 1) for each in media]
        media += self._media(len(earlier.prompt + earlier.output), len(prompt))
        adapter = pick(_NAMES) if changed == "adapter" else adapter
        return adapter, pick(_NAMES) if changed == "salt" else salt, media

    def _media(self, start: int, end: int) -> list[Media]:
        """Side by side, near the start or at the end."""
        pick, media = self._random.choice, []
        attached, gap = pick(_ATTACHED), pick((0, 0, 0, 2))
        last = max(start, end - sum(_MEDIA[id] + gap for id in attached) + gap)
        offset = pick((last, start + pick((0, 1, 2, pick(self._sizes) - 1))))
        for id in attached:
            media.append(Media(id, offset, _MEDIA[id]))
            offset += _MEDIA[id] + gap
        return media

    def _prompt(self, kind: str, earlier: Submit | None) -> tuple[int, ...]:
        random, stem = self._random, self._stem
        if kind == "level":  # as long as the last, so that both need a block in the same step
            return self._words(len(self._sent[-1].prompt) if self._sent else self._length(12))
        tail = self._words(self._length(random.choice((4, 16, 24, self._max_len))))
        prompts = {
            "stem": stem + tail,
            "cut": stem[: self._length(len(stem))] + tail[:8],
            "short": tail[:6],
            "half": self._words(self._max_len // 6 + self._length(self._max_len // 2)),
            "long": (stem + self._words(self._max_len))[: self._max_len - self._length(8)],
        }
        if earlier:
            turn = random.choice(earlier.answers())
            said, at = turn.prompt + turn.output, random.randrange(len(earlier.prompt))
            prompts |= {
                "same": earlier.prompt,
                "next": said + tail[:4],
                "part": said[: self._length(len(said))],
                "near": (*said[:at], said[at] + 8, *earlier.prompt[at + 1 :]),
            }
        return prompts.get(kind, tail)

    def _length(self, most: int) -> int:
        """Often at the end of a block, or one token from it."""
        random, size = self._random, self._random.choice(self._sizes)
        length = random.randint(1, most)
        near = length // size * size + random.choice((-1, 0, 0, 1))
        return near if 1 <= near <= most and random.random() < 0.5 else length

    def _words(self, count: int) -> tuple[int, ...]:
        return tuple(self._random.choices(_WORDS, k=count))


def _sampled(prompt: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Each token is a function of its prefix, as under greedy decoding."""
    tokens, state = list(prompt), 0
    for position in range(len(prompt) + count - 1):
        state = (state * 1_000_003 + tokens[position]) % (2**61 - 1)
        if position + 1 == len(tokens):
            tokens.append(_STOP + state % (len(_WORDS) + 1))
    return tuple(tokens[len(prompt) :])
