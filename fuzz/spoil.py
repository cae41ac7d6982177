"""Spoiling valid input a little, so that most of it gets past the JSON parser.

Every choice comes from one `Random`, which hypothesis supplies, replays and shrinks.
"""

import json
from collections.abc import Iterator
from copy import deepcopy
from random import Random
from typing import Any, get_args

from multikv_contract import LEVELS, Dtype, GroupKeep, Layout, Payload, Policy

_EDGES = [sign * (2**power - less) for sign in (1, -1) for power in (31, 32, 63) for less in (0, 1)]
_NUMBERS = [*range(-1, 10), 16, 64, 255, 256, 1000, 2**16, 2**20, 2**24, 2**40, 10**30, *_EDGES]
_FRACTIONS = [0.5, 16.0, -0.0, 1e18, 1e308, float("inf"), float("nan")]
_TEXTS = ["", " ", "16", "128k", "40GiB", "BF16", "\0", "\ud800", "é\u202e\n", "{0}%s", "x" * 2000]
_WORDS = [
    *LEVELS,
    *(word for kind in (GroupKeep, Layout, Payload, Policy) for word in get_args(kind)),
    *get_args(get_args(Dtype)[0]),
]
_SHAPES: list[object] = [None, True, False, [], {}, [[]], [None], [0], {"": {}}]
_MARKS = [b"\xef\xbb\xbf", b"\xff\xfe", b"\0", b"\r", b"\n", b"\\", b'"', b",", b"#", b"[" * 99]

Place = tuple[Any, Any]
"""A list or an object, and an index or key of it."""


def spoilt(random: Random, original: Any, donor: Any = None) -> Any:
    """A copy with a few changes. `donor` is valid input from which further fields may come."""
    root = [deepcopy(original)]
    for _ in range(random.choice((1, 1, 1, 2, 2, 4))):
        if places := list(_places(root)):
            _change(random, _pick(random, places), places + list(_places(donor)))
    return root[0] if root else None


def saved(random: Random, *values: Any) -> bytes:
    """The values as lines of JSON, now and then in another encoding or with damaged bytes."""
    text = "\n".join(map(json.dumps, values))
    if random.randrange(8) < 7:
        return text.encode()
    return damaged(random, text.encode(random.choice(("utf-8", "utf-8-sig", "utf-16"))))


def damaged(random: Random, data: bytes) -> bytes:
    for _ in range(random.randrange(3)):
        start = random.randint(0, len(data))
        new = random.choice((b"", random.choice(_MARKS), random.randbytes(2), data[start:][:40]))
        data = data[:start] + new + data[start + random.choice((0, 1, 5, len(data))) :]
    return data


def _places(value: Any) -> Iterator[Place]:
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _pick(random: Random, places: list[Place]) -> Place:
    """A field's name first, so that a long list of tokens does not crowd out the options."""
    by_name: dict[object, list[Place]] = {}
    for holder, key in places:
        name = key if isinstance(key, str) else type(holder[key])
        by_name.setdefault(name, []).append((holder, key))
    return random.choice(random.choice(list(by_name.values())))


def _change(random: Random, place: Place, others: list[Place]) -> None:
    (holder, key), (other, other_key) = place, _pick(random, others)
    value, move = holder[key], random.randrange(12)
    if move < 5 and type(value) is int:
        near = [value + 1, value - 1, value * 2, value // 2]
        holder[key] = random.choice(random.choice((near, _NUMBERS)))
    elif move < 5 and isinstance(value, str):
        used = [held[at] for held, at in others if isinstance(held[at], str)]
        holder[key] = random.choice(random.choice(([value, *used], _WORDS, [value[1:]])))
    elif move < 5 and isinstance(value, list):
        cut = random.randint(0, len(value))
        holder[key] = random.choice((value[:cut], value[::-1], value + deepcopy(value[cut:])))
    elif move < 7:
        del holder[key]
    elif move < 9 and isinstance(holder, dict) and isinstance(other, dict):
        holder[other_key] = deepcopy(other[other_key])
    else:
        kinds: list[list[Any]] = [_NUMBERS, _FRACTIONS, _TEXTS, _SHAPES, [other[other_key]]]
        holder[key] = deepcopy(random.choice(random.choice(kinds)))
