"""Generated topologies and options. A case is built from one seed, and `shrink` needs no more."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any, cast

from multikv_conformance.cases.buckets import bucketed_caches, tight_caches
from multikv_conformance.cases.topologies import latent, published, state
from multikv_conformance.declared import within
from multikv_conformance.measures import memory_for, pools_of, without_memory_limit
from multikv_contract import (
    Cache,
    Case,
    KvCache,
    LatentCache,
    Options,
    PlanRefused,
    Policy,
    StateCache,
    StateTensor,
    Topology,
    Unsupported,
)
from multikv_reference.plan import plan as reference_plan
from multikv_reference.sizes import buckets, content_bytes, page_bytes, row_bytes

_DTYPES = ("float32", "bfloat16", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "uint8")
_RULES = {"vllm": 4, "optimal": 3}  # how much more there is to get wrong in a plan
_INTEGERS = ("int8", "int32", "int64")
_PATTERNS = ("1", "1", "10", "01", "1110", "0001", "110", "100000000000", "011111111111")


def _one_of(random: Random, *values: Any) -> Any:
    return random.choice(values)


def _role(random: Random, block_tokens: int, dtypes: Sequence[str]) -> Cache:
    """A kind of cache that several layers have. Every page is a multiple of 8 bytes."""
    kind = _one_of(random, "kv", "kv", "latent", "latent", "state")
    shared: dict[str, Any] = {
        "name": "role",
        "layer": 0,
        "block_tokens": _one_of(random, *[block_tokens] * 5, 4, 8, 2, 6, 16),
        "stride_align": _one_of(random, *[1] * 6, 64, 96),
    }
    cache: Cache
    if kind == "state":
        conv = StateTensor(shape=(_one_of(random, 8, 24), 3), dtype=_one_of(random, *_DTYPES[:4]))
        shape = (_one_of(random, 1, 2), 4, _one_of(random, 4, 8))
        cache = StateCache(tensors=(conv, StateTensor(shape=shape, dtype="float32")), **shared)
    else:
        keep = _one_of(random, "all", "all", "all", "window", "window", "chunk", "ring")
        shared |= {
            "dtype": random.choice(dtypes),
            "keep": keep,
            "span": _one_of(random, 8, 8, 12, 5, 1, 32) if keep in ("window", "chunk") else None,
            "tokens_per_row": min(_one_of(random, 1, 1, 1, 2, 16), shared["block_tokens"]),
        }
        dim = _one_of(random, 8, 16, 24)
        if kind == "kv":
            heads, value_dim = _one_of(random, 1, 2), _one_of(random, dim, dim, 8)
            cache = KvCache(heads=heads, key_dim=dim, value_dim=value_dim, **shared)
        else:
            cache = LatentCache(dim=dim, page_align=_one_of(random, 1, 1, 72, 64), **shared)
        if random.random() < 0.2:
            cache = replace(cache, row_bytes=row_bytes(cache) + 8)
    if random.random() < (0.1 if kind == "latent" else 0.2):
        padding = _one_of(random, 0, 8, 64, content_bytes(cache))
        cache = replace(cache, page_bytes=content_bytes(cache) + padding)
    return cache


def _variant(random: Random, role: Cache) -> Cache:
    """Nearly the same cache, so that it shares a bucket, a page size or a shape, and not all."""
    if isinstance(role, StateCache):
        padded = replace(role, page_bytes=page_bytes(role) + _one_of(random, 0, 8))
        return random.choice((padded, replace(role, block_tokens=2 * role.block_tokens)))
    variants = (
        replace(role, page_bytes=page_bytes(role) * _one_of(random, 1, 2, 3)),
        replace(role, page_bytes=page_bytes(role) + 8),
        replace(role, keep="window", span=_one_of(random, 8, 5)),
        replace(role, keep=_one_of(random, "all", "ring"), span=None),
    )
    return random.choice(variants)


def _layered_caches(random: Random, most_caches: int, dtypes: Sequence[str]) -> list[Cache]:
    """Layers that repeat a few roles in patterns, as real models do."""
    block_tokens = _one_of(random, 4, 4, 8, 2, 6, 1)
    roles = [_role(random, block_tokens, dtypes)]
    for _ in range(_one_of(random, 0, 1, 1, 2, 2, 3, 4)):
        new = _role(random, block_tokens, dtypes)
        roles.append(_one_of(random, new, new, _variant(random, random.choice(roles))))
    common = random.choice(_PATTERNS)
    patterns = [_one_of(random, common, random.choice(_PATTERNS)) for _ in roles]
    layers = _one_of(random, 4, 2, 1, 3, 6, 9, 12)
    draft = _one_of(random, None, None, layers - 1)
    draft_role = _one_of(random, None, None, None, len(roles) - 1)
    return [
        replace(role, name=f"layers.{layer}.{'abcde'[n]}", layer=layer, draft=is_draft)
        for layer in range(layers)
        for n, (role, pattern) in enumerate(zip(roles, patterns, strict=True))
        for is_draft in [layer == draft or n == draft_role]
        if pattern[layer % len(pattern)] == "1"
    ][:most_caches] or [replace(roles[0], name="layers.0.a")]


def _topology(random: Random, caches: list[Cache]) -> Topology:
    """The caches, published in any order."""
    groups = []
    for bucket in buckets(random.sample(caches, len(caches))):
        cut = random.randrange(len(bucket))
        groups += [part for part in (bucket[:cut], bucket[cut:]) if part]
    if len(groups) > 1 and random.random() < 0.1:  # members that may not share a table
        groups[:2] = [groups[0] + groups[1]]
    return Topology(
        name="generated",
        caches=tuple(caches),
        groups=tuple(tuple(cache.name for cache in group) for group in groups),
        borrows={"borrower": random.choice(caches).name} if random.random() < 0.3 else {},
    )


def served_topology(random: Random, keeps: Sequence[str]) -> Topology:
    """A group for each of `keeps`, as engines serve them: mostly with one block size."""
    common, groups = _one_of(random, 4, 4, 8, 2, 6), list[list[Cache]]()
    apart = common * _one_of(random, 1, 1, 1, 2)  # states far apart let a hit end inside a block
    for layer, keep in enumerate(random.sample(keeps, len(keeps))):
        size = common * _one_of(random, *[1] * 7, 2)
        span = {"window": _one_of(random, 5, 8, 13, 2, size + 1), "chunk": 2 * size}.get(keep)
        fields = {"keep": keep, "span": span, "dtype": _one_of(random, *_DTYPES[:3])}
        if keep == "state":
            groups.append([state(layer, block_tokens=apart)])
        else:
            groups.append([latent("attn", layer, dim=8, block_tokens=size, **fields)])
    return published("generated", *groups)


def generated_case(
    random: Random,
    policies: Sequence[str],
    layouts: Sequence[str],
    limits: Sequence[str] = (),
    *,
    runs: bool,
) -> Case:
    """A case that `runs` is small, and its pool holds one to three requests."""
    weights = [1 if runs else _RULES.get(name, 1) for name in policies]
    policy = cast(Policy, random.choices(policies, weights)[0])
    most_caches = 5 if runs else _one_of(random, 5, 6, 30) if policy == "optimal" else 60
    if policy == "optimal" and not runs and random.random() < 0.4:
        caches = tight_caches(random)
    elif runs or policy == "published" or random.random() < 0.3:
        caches = _layered_caches(random, most_caches, _DTYPES if runs else _DTYPES + _INTEGERS)
    else:
        caches = bucketed_caches(random, few=policy == "optimal" and random.random() < 0.8)
    topology = within(_topology(random, caches), limits)
    options = Options(
        policy=policy,
        layout=_one_of(random, *layouts, layouts[0]),
        memory_bytes=2**20 if runs else 2**26,
        max_len=_one_of(random, 24, 33, 40) if runs else _one_of(random, 40, 257, 4096),
        step_tokens=_one_of(random, 8, 8, 3, 16, 2048, 1),
        prefix_caching=_one_of(random, True, True, False),
        draft_tokens=_one_of(random, 2, 0, 3),
        checkpoint_blocks=_one_of(random, 0, 1, 2),
        hybrid=_one_of(random, *[True] * 5, False),
        max_groups=_one_of(random, None, None, 1, 2, 2, 3, 3, 4, 8)
        if policy == "optimal"
        else None,
    )
    try:
        plan = reference_plan(topology, without_memory_limit(options))
    except (PlanRefused, Unsupported):
        return Case(topology=topology, options=options)
    memory = memory_for(plan, _one_of(random, 2, 1, 3))
    spare = _one_of(random, 0, 5, 3 * pools_of(plan)[0].block_bytes + 1, *[-1, 2**33] * (not runs))
    return Case(topology=topology, options=replace(options, memory_bytes=memory + spare))
