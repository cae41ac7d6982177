"""Generated workloads. Each turns on a few of the engine's abilities, and then uses them heavily."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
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
    Submit,
    Tick,
    Topology,
    Turn,
    Workload,
)
from multikv_contract.workload import Action

_STOP, _WORDS = 1, range(2, 10)
_NAMES = (None, "x", "y")  # of adapters, salts and media alike, for keys that confuse them
_MEDIA = {"x": 5, "y": 5, "z": 2}  # and their lengths
_ATTACHED = ("", "x", "x", "y", "z", "xy", "xz", "xx", "yx")
_ROOMY = 2**40


def served_case(
    random: Random,
    topology: Topology | None,
    policies: Sequence[str],
    layouts: Sequence[str],
    offer: Offer,
) -> tuple[Case, Serving]:
    """A case with ample memory and no workload yet. Most settings keep the engine's default."""
    able, pick = offer.abilities, random.choice
    in_flight = pick((1, 2, 2, 3)) if "in_flight" in able else 1
    drafts = pick((0, 0, 1, 2, 3)) if "drafts" in able else 0
    changed = pick((0.0, 0.15, 0.15, 0.3))
    serving = Serving(
        steps_in_flight=in_flight,
        max_requests=pick((2, 4, 8, 8)),
        lookahead=pick((0, 1, drafts, drafts)) if drafts and "lookahead" in able else 0,
        transfers=bool({"load", "send"} & set(able)) and random.random() < 0.35,
        settings={k: pick(v) for k, v in offer.settings.items() if v and random.random() < changed},
    )
    options = Options(
        policy=cast(Policy, "published" if "published" in policies else pick(policies)),
        layout=cast(Layout, pick([layouts[0], *(each for each in layouts if each != "layer")])),
        memory_bytes=_ROOMY,
        max_len=pick((24, 33, 48, 64, 96)),
        step_tokens=in_flight * pick((5, 8, 12, 19, 32, 96)),
        prefix_caching=random.random() < 0.9,
        draft_tokens=drafts,
        checkpoint_blocks=pick((0, 1)),
    )
    return Case(topology=topology or served_topology(random), options=options), serving


def with_workload(random: Random, case: Case, plan: Plan, serving: Serving, offer: Offer) -> Case:
    """The pool holds a single request of `max_len` tokens, or a few, or all."""
    requests, spare = random.choice(((1, 0), (1, 1), (1, 3), (1, 8), (2, 0), (3, 0), (16, 0)))
    spare += len(underestimated_groups(plan)) * sum(pool.need for pool in pools_of(plan))
    memory = memory_for(plan, requests) + spare * max(pool.block_bytes for pool in pools_of(plan))
    actions = tuple(_Clients(random, case.options, plan, serving, offer).actions())
    options = replace(case.options, memory_bytes=memory)
    return replace(case, options=options, workload=Workload(serving=serving, actions=actions))


class _Clients:
    """They share a system prompt, repeat each other, and go on from earlier answers."""

    def __init__(
        self, random: Random, options: Options, plan: Plan, serving: Serving, offer: Offer
    ) -> None:
        self._random, self._max_len, self._drafts = random, options.max_len, options.draft_tokens
        uses = [*offer.abilities, "abort", "stop", "priority", "fail"]
        self._uses = {use for use in uses if random.random() < (0.5 if use == "priority" else 0.25)}
        self._uses -= {"reset"} if serving.transfers else {"load", "send"}
        if serving.transfers:
            self._uses |= {"load", "abort"} & set(uses) if random.random() < 0.7 else set()
        self._sizes = [group.block_tokens for group in plan.groups]
        self._sizes.append(lcm(*self._sizes))
        self._stem = self._words(self._length(options.max_len * 3 // 4))
        self._reloads = random.random() < 0.5  # every adapter is loaded under one name
        self._sent: list[Submit] = []

    def actions(self) -> Iterator[Action]:
        random, uses = self._random, self._uses
        pace, count = random.choice((0.08, 0.25, 0.5, 0.85)), random.randint(4, 14)
        for _ in range(200):
            while len(self._sent) < count and (not self._sent or random.random() < pace):
                self._sent.append(self._submit(f"r{len(self._sent)}"))
                yield self._sent[-1]
            if "abort" in uses and random.random() < 0.3 * pace:
                yield Abort(random.choice(self._sent[-3:]).request)
            moving = [each.request for each in self._sent if each.remote or each.sends]
            yield Tick(
                accept=tuple(random.randint(0, self._drafts) for _ in range(2) if self._drafts),
                finish=tuple(name for name in moving if random.random() < 0.25),
                fail=tuple(name for name in moving if "fail" in uses and random.random() < 0.2),
                reset="reset" in uses and random.random() < 0.06,
            )
            if len(self._sent) == count and random.random() < 0.04:
                return

    def _submit(self, name: str) -> Submit:
        random, pick = self._random, self._random.choice
        prompt = self._prompt()[: self._max_len - 1]
        room = self._max_len - len(prompt)
        length = min(room, pick((1, 2, random.randint(1, 12), random.randint(1, 30), room)))
        offset, weights = pick((0, 1, 2, pick(self._sizes) - 1)), pick(_NAMES)
        media = [Media(id, offset + 7 * n, _MEDIA[id]) for n, id in enumerate(pick(_ATTACHED))]
        choices: dict[str, dict[str, Any]] = {
            "stop": {"stop": _STOP},
            "adapter": {
                "adapter": weights,
                "adapter_name": "x" if weights and self._reloads else None,
            },
            "salt": {"salt": pick(_NAMES)},
            "media": {"media": tuple(m for m in media if m.offset + m.length <= len(prompt))},
            "priority": {"priority": random.randint(0, 3)},
            "max_hit": {"max_hit": pick((None, None, 0, self._length(len(prompt)) - 1))},
            "load": {"remote": pick((0, len(prompt), self._length(len(prompt))))},
        }
        fields = {k: v for use in choices if use in self._uses for k, v in choices[use].items()}
        if "send" in self._uses and random.random() < 0.5:  # as the prefill half of a pair does
            return Submit(name, prompt, _sampled(prompt, 1), sends=True, **fields)
        request = Submit(name, prompt, _sampled(prompt, length), **fields)
        while "turns" in self._uses and random.random() < 0.5:
            last, more = request.answers()[-1], self._words(random.randint(1, 9))
            before = last.prompt + last.output[:-1] + more
            if len(before) + 6 <= self._max_len:
                turn = Turn(more, _sampled(before, random.randint(1, 6)))
                request = replace(request, turns=(*request.turns, turn))
        return request

    def _prompt(self) -> tuple[int, ...]:
        random, stem = self._random, self._stem
        tail = self._words(self._length(random.choice((4, 16, self._max_len))))
        prompts = [stem + tail, stem + tail, stem[: self._length(len(stem))] + tail, tail]
        for earlier in random.sample(self._sent, min(1, len(self._sent))):
            said, at = earlier.prompt + earlier.output, random.randrange(len(earlier.prompt))
            prompts += [earlier.prompt, said + tail[:4], said[: self._length(len(said))]]
            prompts.append((*said[:at], said[at] + 8, *earlier.prompt[at + 1 :]))
        return random.choice(prompts)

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
