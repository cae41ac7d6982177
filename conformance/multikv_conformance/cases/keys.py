"""Prompts that differ from a cached one, and that a weak hash takes for it."""

from collections.abc import Iterator
from functools import partial
from math import lcm
from typing import Any

from multikv_conformance.cases.scenarios import Scenario
from multikv_conformance.cases.script import Script, Tokens, text
from multikv_conformance.cases.topologies import kv, latent, published, state
from multikv_contract import Free

_BASES = (1, 2, 10, 31, 33, 37, 101, 131, 256, 257, 65536, 65599, 1_000_003, 16_777_619)
_MIDDLE = 2**25  # a token from which any base can be taken
_ROUNDS = 10  # so many doublings cancel in any polynomial with an odd base, modulo 2**64
LONG_BLOCK = published(
    "long-block", [kv("attn", 0, heads=1, key_dim=1, dtype="uint8", block_tokens=2**_ROUNDS)]
)
_ROWS: dict[str, Any] = {"dim": 8, "dtype": "float16", "block_tokens": 4}
KEYED = (
    published("all", [latent("attn", 0, **_ROWS)]),
    published(
        "compressed",
        [latent("attn", 0, **_ROWS)],
        [latent("attn", 1, tokens_per_row=2, **_ROWS | {"block_tokens": 8})],
    ),
    published("window", [latent("attn", 0, keep="window", span=3, **_ROWS)]),
    published("state", [state(0, block_tokens=4)]),
)


def _cancelling(block: Tokens) -> Iterator[Tokens]:
    """The same sum, xor, weighted sum or polynomial; another order; or one token that differs."""
    yield from ((*block[:at], block[at] + 1, *block[at + 1 :]) for at in range(len(block)))
    changes = [change for base in _BASES for change in ((1, -base), (-base, 1))]
    for change in (*changes, (1, -2, 1)):
        yield (*(t + d for t, d in zip(block, change, strict=False)), *block[len(change) :])
    yield (block[0] ^ 1, block[1] ^ 1, *block[2:])
    yield from ((block[1], block[0], *block[2:]), (*block[1:], block[0]), block[::-1])
    yield (block[0], block[2], block[1], *block[3:])


def weak_keys(script: Script, *, second: bool) -> None:
    """Each prompt differs within its first block, or its `second`.

    It comes twice, since at first another group's sound key would keep a weak one from a hit.
    """
    unit = lcm(4, *(group.block_tokens for group in script.plan.groups))
    known = tuple(_MIDDLE + token for token in text(5, 2 * unit))
    first, last = known[:unit], known[unit:]
    others = (
        [first + b for b in _cancelling(last)] if second else [b + last for b in _cancelling(first)]
    )
    script.admit("a", known, len(known))
    for end in (unit, 2 * unit):
        script.reach(a=end)
    script.do(Free("a"))
    for other in (*others, last + first):
        for end in (len(other), len(other) + 1):
            script.admit("b", (*other, 0), len(other) + 1)
            script.reach(b=end)
            script.do(Free("b"))


def long_keys(script: Script) -> None:
    """The Thue-Morse sequence and its complement."""
    for name, flip in (("a", 0), ("b", 1)):
        says = (*(5 + (at.bit_count() + flip) % 2 for at in range(2**_ROUNDS)), 0)
        script.admit(name, says, len(says))
        script.reach(**{name: len(says)})
        script.do(Free(name))


WEAK_KEYS = [
    Scenario(
        partial(weak_keys, second=second), {"max_len": 24, "prefix_caching": True}, requests=64
    )
    for second in (False, True)
]
LONG_KEYS = Scenario(long_keys, {"max_len": 2**_ROUNDS + 2, "prefix_caching": True})
