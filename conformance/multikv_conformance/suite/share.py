"""The named cases that a run takes: more if it is thorough, and fewer if its backend is slow."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, get_args

from multikv_conformance.backends.candidate import REFERENCE, Candidate
from multikv_conformance.cases.buckets import (
    EQUAL_PAGES,
    EVERY_CUT,
    EVERY_PROMOTION,
    EVERY_RESIZING,
    HARD_TO_PACK,
)
from multikv_conformance.cases.far import HALF_AS_FAR, LAST_BLOCKS_FIRST
from multikv_conformance.cases.keys import KEYED, LONG_BLOCK, LONG_KEYS, WEAK_KEYS
from multikv_conformance.cases.large import LONG, MANY, VAST, VAST_MAX_LEN
from multikv_conformance.cases.limits import LIMITS
from multikv_conformance.cases.parts import parts
from multikv_conformance.cases.pressure import PRESSURE, small_models
from multikv_conformance.cases.scenarios import SCENARIOS
from multikv_conformance.cases.served_shapes import SERVED_TAGGED
from multikv_conformance.cases.topologies import AWKWARD, FAR_APART, ONE_TOKEN, PROMOTED, SCALED
from multikv_conformance.declared import within
from multikv_conformance.runner.named import Named, with_equal_pages
from multikv_conformance.verdict.finding import Inapplicable
from multikv_contract import Layout, Level, Policy, Topology
from multikv_models.miniatures import MINIATURES
from multikv_reference.optimal import MOST_CACHES

# Triton's interpreter runs the four ways of batching on each family, and each other scenario once.
_INTERPRETED = {
    "glm-miniature": ("whole-prefill", "chunked-prefill", "decode", "ragged", "snapshot"),
    "qwen-miniature": ("whole-prefill", "chunked-prefill", "decode", "ragged", "rollback"),
    "deepseek-miniature": ("whole-prefill", "chunked-prefill", "decode", "ragged", "eviction"),
    "glm-ring": ("prefix-hit", "fork"),
    "qwen-ring": ("preemption",),
    "gemma-miniature": ("short",),
}
# A user's model with more caches than this is deep: it runs these, and `mixed` under one packing.
_FEW_CACHES = 16
_LIFE_CYCLE = ("chunked-prefill", "prefix-hit", "preemption")
_RULES = (
    Named(EVERY_PROMOTION, "vllm", "layer", options={"hybrid": False}),
    Named(EVERY_CUT, "vllm", "block"),
    Named(EVERY_RESIZING, "vllm", "pools"),
    Named(EQUAL_PAGES, "vllm", "block"),
    Named(HARD_TO_PACK, "optimal", options={"max_groups": 5}),
)
_PLENTY = 48 * 2**30  # over four times the pool of FAR_APART
SHALLOW = [miniature.topology for miniature in MINIATURES.values() if not miniature.deep]


def named_cases(candidate: Candidate, thorough: bool, level: Level) -> Iterator[Named]:
    if level in ("allocate", "store"):
        for story in ("chunked-prefill", "neighbours"):
            promoted = Named(PROMOTED, "vllm", scenario=story, options={"hybrid": False})
            yield from _inside(promoted, candidate)
        if "vllm" not in candidate.policies:
            yield from usual(PROMOTED, candidate, scenario="chunked-prefill")
        yield from _far_apart(candidate, level)
    for story in ("fork", "mixed")[candidate.is_slow(level) :] if level == "store" else ():
        yield from usual(SCALED, candidate, scenario=story)
    if level == "store" and candidate.backend.traits.interpreted:
        for topology in SERVED_TAGGED:
            yield from usual(topology, candidate, scenario="decode")
    rows = {name: miniature.topology for name, miniature in MINIATURES.items()}
    for row, topology in (rows if level == "forward" else rows | {"awkward": AWKWARD}).items():
        packings = _judged_packings(topology, candidate)
        if (
            level == "forward"
            and packings
            and len(packings[0].topology.caches) < len(topology.caches)
        ):
            continue  # the model needs a kind of cache that the backend lacks
        if level in ("plan", "index"):
            yield from packings
            continue
        miniature = row if row in MINIATURES else None
        for (number, packing), scenario in product(enumerate(packings), SCENARIOS):
            if _is_wanted(row, level, scenario, number == 0, thorough, candidate.is_slow(level)):
                yield replace(packing, scenario=scenario, miniature=miniature)
        for (number, packing), scenario in product(enumerate(packings), LIMITS):
            if _is_limit_wanted(row, level, scenario, number, thorough) and not candidate.is_slow(
                level
            ):
                yield replace(packing, scenario=scenario)
    yield from () if candidate.is_slow(level) else _large_cases(candidate, level)
    if level == "allocate" and not candidate.is_slow(level):
        for story in ("near-misses", "fading", "ragged"):
            yield from usual(ONE_TOKEN, candidate, scenario=story)
        yield from usual(LONG_BLOCK, candidate, scenario=LONG_KEYS, label="weak-keys")
        for topology, story in product(SHALLOW, ("prefix-hit", "eviction", "mixed")):
            even = within(topology, ["equal_blocks"])
            yield from usual(even, candidate, scenario=story, label=f"{story}-equal")
    for named in _RULES if level == "plan" else ():
        yield from _inside(named, candidate)


def _far_apart(candidate: Candidate, level: Level) -> list[Named]:
    """A device gets the whole pool only if it has plenty to spare."""
    requests = 2 if "state_slots" in candidate.limits else 1  # it runs two short ones
    if level != "store":
        return usual(FAR_APART, candidate, scenario="chunked-prefill", requests=requests)
    topology = FAR_APART
    if (device := candidate.backend.device) != "cpu":
        from multikv_conformance.memory import free_bytes

        topology = FAR_APART if (free_bytes(device) or 0) >= _PLENTY else HALF_AS_FAR
    story = {"scenario": LAST_BLOCKS_FIRST, "label": "chunked-prefill"}
    return usual(topology, candidate, **story, requests=requests)


def swept_cases(candidate: Candidate, level: Level) -> Iterator[tuple[str, list[Named]]]:
    """Rows of checks of many small cases. A check takes the name of its first case."""
    if candidate.is_slow(level) or level == "forward":
        return
    for topology in SHALLOW:
        story = {"allocate": "mixed", "store": "short"}.get(level)
        packings: dict[str, list[Named]] = {}
        for part in list(parts(topology))[:: 3 if level == "store" else 1]:
            for named in _packings(part, candidate)[: 1 if story else None]:
                if named.policy != "optimal":
                    named = replace(named, scenario=story, label=topology.name)
                    packings.setdefault(named.name, []).append(named)
        yield from (("parts", cases) for cases in packings.values())
    sweeps = [("pressure", *each) for each in product(small_models(), PRESSURE.items())]
    sweeps += [("weak-keys", topology, ("near", WEAK_KEYS)) for topology in KEYED]
    for row, topology, (story, scenarios) in sweeps if level == "allocate" else ():
        for named in usual(topology, candidate, label=f"{story}-{topology.name}"):
            if named.topology == topology:
                yield row, [replace(named, scenario=scenario) for scenario in scenarios]


def own_cases(
    topology: Topology, candidate: Candidate, thorough: bool, level: Level
) -> Iterator[Named]:
    packings = _judged_packings(topology, candidate)
    if level in ("plan", "index"):
        yield from packings
        return
    deep = len(topology.caches) > _FEW_CACHES
    for (number, packing), scenario in product(enumerate(packings), SCENARIOS):
        if candidate.is_slow(level):
            wanted = number == 0 and (thorough or scenario == ("short" if deep else "mixed"))
        elif deep and level != "allocate" and not thorough:
            wanted = number == 0 and scenario in ("mixed", *_LIFE_CYCLE * (level == "forward"))
        else:
            wanted = number == 0 or scenario == "mixed" or (thorough and not deep)
        if wanted:
            yield replace(packing, scenario=scenario)


def _large_cases(candidate: Candidate, level: Level) -> Iterator[Named]:
    if level == "plan":
        for packing in _packings(VAST, candidate):
            yield replace(packing, options={"max_len": VAST_MAX_LEN})
    if level in ("plan", "index"):
        yield from usual(MANY, candidate)
    if level == "allocate":
        for topology, story in ((VAST, "crowd"), (LONG, "long-context"), (LONG, "long-prefix")):
            yield from usual(topology, candidate, scenario=story)
    if level in ("allocate", "store"):
        yield from usual(AWKWARD, candidate, scenario="crowd")


def usual(topology: Topology, candidate: Candidate, **fields: Any) -> list[Named]:
    """Under the candidate's first packing; or no case, if it lacks every kind of cache here."""
    return [replace(named, **fields) for named in _packings(topology, candidate)[:1]]


def _packings(topology: Topology, candidate: Candidate) -> list[Named]:
    """Every policy and layout that the candidate has, on the nearest topology in its limits."""
    packings = []
    for policy, layout in product(get_args(Policy), get_args(Layout)):
        for named in _inside(Named(topology, policy, layout), candidate):
            uniform = layout == "layer" or (policy == "vllm" and layout == "pools")
            padded = with_equal_pages(named.topology) if uniform else named.topology
            packings.append(replace(named, topology=padded))
    return packings


def _judged_packings(topology: Topology, candidate: Candidate) -> list[Named]:
    """The reference has no `optimal` plan of many caches."""
    packings = _packings(topology, candidate)
    is_reference = candidate.backend.part is REFERENCE or "plan" not in candidate.levels
    if is_reference and len(topology.caches) > MOST_CACHES:
        return [named for named in packings if named.policy != "optimal"]
    return packings


def _inside(named: Named, candidate: Candidate) -> Iterator[Named]:
    is_declared = named.policy in candidate.policies and named.layout in candidate.layouts
    if is_declared and candidate.backend.traits.takes(named.topology):
        with suppress(Inapplicable):
            yield replace(named, topology=within(named.topology, candidate.limits))


def _is_wanted(row: str, level: Level, scenario: str, first: bool, every: bool, slow: bool) -> bool:
    """Every scenario runs under the usual packing, and `mixed` under every packing.

    The costly levels take less than that, unless the run is thorough.
    """
    deep = row in MINIATURES and MINIATURES[row].deep
    if slow and (deep or not first):
        return False
    if every:
        return first or scenario == "mixed" or not deep
    if slow and level == "forward":
        return scenario in _INTERPRETED[row]
    if level == "store" and (deep or (slow and row != "awkward")):
        return first and scenario == "short"
    if slow or (deep and level != "allocate") or (level == "store" and row != "awkward"):
        return first and scenario == "mixed"
    return first or scenario == "mixed"


def _is_limit_wanted(row: str, level: Level, scenario: str, packing: int, every: bool) -> bool:
    """The limits need no model. The first three packings are the three layouts."""
    if level == "forward" or (row in MINIATURES and MINIATURES[row].deep):
        return False
    if level == "store":
        return row == "awkward" and (every or (packing == 0 and scenario == "neighbours"))
    return every or packing == 0 or (row == "awkward" and packing < 3)
