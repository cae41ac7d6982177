"""The named cases that a run takes: more if it is thorough, and fewer if its backend is slow."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import cast, get_args

from multikv_conformance.backends.candidate import REFERENCE, Candidate
from multikv_conformance.cases.buckets import (
    EQUAL_PAGES,
    EVERY_CUT,
    EVERY_PROMOTION,
    EVERY_RESIZING,
    HARD_TO_PACK,
)
from multikv_conformance.cases.large import LONG, MANY, VAST, VAST_MAX_LEN
from multikv_conformance.cases.limits import LIMITS
from multikv_conformance.cases.scenarios import SCENARIOS
from multikv_conformance.cases.topologies import AWKWARD, FAR_APART, ONE_TOKEN, PROMOTED
from multikv_conformance.runner.named import Named, with_equal_pages
from multikv_contract import Layout, Level, Policy, Topology
from multikv_models.miniatures import MINIATURES
from multikv_reference.optimal import MOST_CACHES

_POLICIES: tuple[Policy, ...] = ("published", "vllm", "optimal")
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


def named_cases(candidate: Candidate, thorough: bool, level: Level) -> Iterator[Named]:
    if level in ("allocate", "store"):
        for story in ("chunked-prefill", "neighbours"):
            yield Named(PROMOTED, "vllm", scenario=story, options={"hybrid": False})
        if "vllm" not in candidate.policies:
            yield replace(usual_packing(PROMOTED, candidate), scenario="chunked-prefill")
        yield replace(usual_packing(FAR_APART, candidate), scenario="chunked-prefill", requests=1)
    rows = {name: miniature.topology for name, miniature in MINIATURES.items()}
    for row, topology in (rows if level == "forward" else rows | {"awkward": AWKWARD}).items():
        packings = _judged_packings(topology, candidate, level)
        if level in ("plan", "index"):
            yield from packings
            continue
        miniature = row if row in MINIATURES else None
        for (number, packing), scenario in product(enumerate(packings), SCENARIOS):
            if _is_wanted(row, level, scenario, number == 0, thorough, candidate.slow):
                yield replace(packing, scenario=scenario, miniature=miniature)
        for (number, packing), scenario in product(enumerate(packings), LIMITS):
            if _is_limit_wanted(row, level, scenario, number, thorough) and not candidate.slow:
                yield replace(packing, scenario=scenario)
    yield from () if candidate.slow else _large_cases(candidate, level)
    if level == "allocate" and not candidate.slow:
        yield from (
            Named(ONE_TOKEN, scenario=story) for story in ("near-misses", "fading", "ragged")
        )
    if level == "plan":
        yield Named(EVERY_PROMOTION, "vllm", "layer", options={"hybrid": False})
        yield Named(EVERY_CUT, "vllm", "block")
        yield Named(EVERY_RESIZING, "vllm", "pools")
        yield Named(EQUAL_PAGES, "vllm", "block")
        yield Named(HARD_TO_PACK, "optimal", options={"max_groups": 5})


def own_cases(
    topology: Topology, candidate: Candidate, thorough: bool, level: Level
) -> Iterator[Named]:
    packings = _judged_packings(topology, candidate, level)
    if level in ("plan", "index"):
        yield from packings
        return
    deep = len(topology.caches) > _FEW_CACHES
    for (number, packing), scenario in product(enumerate(packings), SCENARIOS):
        if candidate.slow:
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
        yield usual_packing(MANY, candidate)
    if level == "allocate":
        for topology, story in ((VAST, "crowd"), (LONG, "long-context"), (LONG, "long-prefix")):
            yield replace(usual_packing(topology, candidate), scenario=story)
    if level in ("allocate", "store"):
        yield replace(usual_packing(AWKWARD, candidate), scenario="crowd")


def usual_packing(topology: Topology, candidate: Candidate) -> Named:
    return _packings(topology, candidate)[0]


def _packings(topology: Topology, candidate: Candidate) -> list[Named]:
    """Every policy and layout; first those that the candidate has, for the first is the usual."""
    policies = (*_POLICIES, "own") if "own" in candidate.policies else _POLICIES
    packings = []
    for policy, layout in product(policies, cast(tuple[Layout, ...], get_args(Layout))):
        uniform = layout == "layer" or (policy == "vllm" and layout == "pools")
        packings.append(Named(with_equal_pages(topology) if uniform else topology, policy, layout))
    return sorted(packings, key=lambda named: not _has(candidate, named))


def _judged_packings(topology: Topology, candidate: Candidate, level: Level) -> list[Named]:
    """Where the reference has no `optimal` plan of so many caches, that is one skip."""
    packings = _packings(topology, candidate)
    if candidate.backend.part is REFERENCE and len(topology.caches) > MOST_CACHES:
        return [p for p in packings if p.policy != "optimal" or level == "plan"]
    return packings


def _has(candidate: Candidate, named: Named) -> bool:
    return named.policy in candidate.policies and named.layout in candidate.layouts


def _is_wanted(row: str, level: Level, scenario: str, usual: bool, every: bool, slow: bool) -> bool:
    """Every scenario runs under the usual packing, and `mixed` under every packing.

    The costly levels take less than that, unless the run is thorough.
    """
    deep = row in MINIATURES and MINIATURES[row].deep
    if slow and (deep or not usual):
        return False
    if every:
        return usual or scenario == "mixed" or not deep
    if slow and level == "forward":
        return scenario in _INTERPRETED[row]
    if level == "store" and (deep or (slow and row != "awkward")):
        return usual and scenario == "short"
    if slow or (deep and level != "allocate") or (level == "store" and row != "awkward"):
        return usual and scenario == "mixed"
    return usual or scenario == "mixed"


def _is_limit_wanted(row: str, level: Level, scenario: str, packing: int, every: bool) -> bool:
    """The limits need no model. The first three packings are the three layouts."""
    if level == "forward" or (row in MINIATURES and MINIATURES[row].deep):
        return False
    if level == "store":
        return row == "awkward" and (every or (packing == 0 and scenario == "neighbours"))
    return every or packing == 0 or (row == "awkward" and packing < 3)
