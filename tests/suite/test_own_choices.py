"""An allocator with its own habits passes, and one with a fault is caught by fixed cases."""

import re
import shlex
import sys
from contextlib import closing
from dataclasses import replace
from functools import reduce
from operator import xor
from pathlib import Path

import pytest
import queue_engine as engine

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.declared import within
from multikv_conformance.runner.named import Named
from multikv_conformance.suite.catalogue import catalogue
from multikv_conformance.suite.selection import Selection
from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.share import SHALLOW
from multikv_conformance.suite.worker import is_generated
from multikv_conformance.verdict.finding import Mismatch
from multikv_conformance.verdict.results import Run
from multikv_conformance.verdict.standing import standings
from multikv_contract import Unsupported
from multikv_reference import ReferenceBackend

ALLOCATE = Settings((), levels=("allocate",))


def candidate_of(backend):
    return Candidate(Completed(backend(), "queue"), ("--backend", "queue"))


def standing_of(backend, settings=ALLOCATE):
    selection = Selection([candidate_of(backend)], settings)
    results = [check.result("exact", shrinks=False) for check in selection.checks]
    assert [result.finding for result in results if result.finding] == []
    return standings(Run(results, {}, [], 0.0, selection.scopes()))[0]


def first_failure(candidate, *rows):
    """Among the cases that no seed changes."""
    for check in catalogue(candidate, ALLOCATE):
        if not is_generated(check) and check.row in (rows or [check.row]):
            result = check.result("exact")
            if result.finding:
                return result
    pytest.fail("the fault was missed")


@pytest.mark.parametrize(
    "allocator",
    [
        engine.FreesWindowsLate,
        engine.FreesWindowsLater,
        engine.ReservesPrompt,
        engine.ReservesUnseen,
        engine.CachesAtEnd,
        engine.LeavesTokenOnResume,
    ],
)
def test_a_right_habit_passes(allocator):
    rows = "awkward", "gemma-miniature", "one-token", "pressure/*/*window*", "generated"
    standing = standing_of(engine.backend(allocator), replace(ALLOCATE, cases=rows))
    assert (standing.verdict, standing.notes.seen["hits"] > 50) == ("passed, with gaps", True)


def refusing_unequal(allocator):
    def make(plan, options):
        if options.prefix_caching and len({group.block_tokens for group in plan.groups}) > 1:
            raise Unsupported("prefix caching needs one block size")
        return allocator(plan, options)

    return make


@pytest.mark.parametrize("refuses", [False, True])
@pytest.mark.parametrize(
    ("allocator", "words"),
    [
        (engine.HitNotTrimmed, r"has no block for it b: hit \d+, table \[-"),
        (engine.WindowRoundedDown, r"has no block for it b: hit \d+, table \[-"),
        (engine.SharedNotCounted, r"still held by another: blocks \[\d"),
        (engine.EvictedStaysHashed, r"read block (\d+), .* block \1, .* took it"),
    ],
)
def test_a_fault_of_equal_blocks_is_caught_under_pressure(allocator, words, refuses):
    backend = engine.backend(refusing_unequal(allocator) if refuses else allocator)
    result = first_failure(candidate_of(backend), "pressure")
    assert re.search(words, " ".join((result.finding.difference, *result.finding.changes)))
    assert len(result.reproducer.events) <= 12


def test_a_leak_names_its_block_and_its_event():
    finding = first_failure(candidate_of(engine.backend(engine.Leaks))).finding
    assert re.match(r"short since event \d+ \(rollback a\); .* blocks \[\d", finding.changes[0])


def polynomial(base, bits):
    return lambda tokens: reduce(lambda hashed, token: (hashed * base + token) % 2**bits, tokens, 0)


@pytest.mark.parametrize(
    "weak",
    [
        sum,
        frozenset,
        lambda tokens: reduce(xor, tokens),
        lambda tokens: (sum(tokens), sum(at * token for at, token in enumerate(tokens))),
        lambda tokens: tuple(tokens[1:]),
        polynomial(31, 64),
        polynomial(1_000_003, 64),
        polynomial(0x9E3779B97F4A7C15, 64),
    ],
)
def test_a_weak_key_is_caught(weak):
    candidate = candidate_of(engine.backend(engine.hashing(weak)))
    assert (
        "from other tokens"
        in first_failure(candidate, "weak-keys", "long-block").finding.difference
    )


@pytest.mark.parametrize("allocator", ["HitNotTrimmed", "EvictedStaysHashed"])
def test_a_reproducer_is_as_small_through_the_protocol(allocator, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join([str(Path(__file__).parent), *sys.path]))
    serve = [
        sys.executable,
        "-m",
        "multikv_cli",
        "serve",
        f"--backend=queue_engine:Own.{allocator}",
    ]
    with closing(load_candidate(("--exec", shlex.join(serve)))) as served:
        outside = first_failure(served, "pressure")
    inside = first_failure(candidate_of(engine.backend(getattr(engine, allocator))), "pressure")
    assert (outside.reproducer, outside.finding) == (inside.reproducer, inside.finding)


def test_a_failure_is_headed_by_an_event_that_the_engine_got():
    class ForgetsChild(engine.QueueAllocator):
        fork = None

        def admit(self, request, prompt):
            return super().admit(request, prompt) + (request == "b")

    candidate = candidate_of(engine.backend(ForgetsChild, "no_fork"))
    with pytest.raises(Mismatch, match=r"for event \d+ \(admit b\)"):
        Named(SHALLOW[0], scenario="fork").trial(candidate).run("allocate")


class Confined(engine.CachesAtEnd):
    """It stops on anything outside the limits that it declares."""

    fork = None

    def __init__(self, plan, options):
        super().__init__(plan, options)
        assert len({group.block_tokens for group in plan.groups}) == 1
        assert all(group.keep != "chunk" for group in plan.groups)
        if any(group.keep != "state" for group in plan.groups):
            assert all(group.num_blocks for group in plan.groups if group.keep == "state")


def test_a_backend_gets_every_level_inside_its_limits():
    limits = "equal_blocks", "state_slots", "caches_at_end", "no_fork", "no_chunk"
    cases = (
        "awkward/*/mixed-published-*",
        "*-ring/*/mixed-published-block",
        "pressure",
        "generated/allocate",
    )
    standing = standing_of(engine.backend(Confined, *limits), Settings((), cases=cases))
    assert standing.notes.seen["hits with windows"] > 0
    assert not standing.notes.skipped
    assert all(gap.startswith("warning: lost") for gap in standing.gaps)


def test_what_a_backend_lacks_is_no_gap():
    backend = engine.backend(engine.QueueAllocator, "equal_blocks", "no_state", "no_ring")
    standing = standing_of(backend)
    assert standing.verdict == "passed"
    assert standing.lacks == ("levels plan, index, store", "unequal block sizes", "rings", "states")


def test_no_alignment_and_no_optional_count_is_asked_of_a_backend_without_them():
    class Plain(ReferenceBackend):
        limits = "no_alignment", "no_num_paged_groups"

        def plan(self, topology, options):
            assert {cache.stride_align for cache in topology.caches} == {1}
            assert {getattr(cache, "page_align", 1) for cache in topology.caches} == {1}
            return super().plan(topology, options)

        def index(self, topology, plan):
            index = super().index(topology, plan)
            del index.num_paged_groups
            return index

    cases = "*-miniature", "awkward", "parts", "generated/*/part-0"
    standing = standing_of(Plain, Settings((), levels=("plan", "index"), cases=cases))
    assert not standing.doubts


@pytest.mark.parametrize("topology", SHALLOW, ids=lambda topology: topology.name)
def test_equal_blocks_leave_a_miniature_its_caches(topology):
    even = within(topology, ["equal_blocks"])
    assert len({cache.block_tokens for cache in even.caches}) == 1
    assert (len(even.caches), within(even, ["equal_blocks"])) == (len(topology.caches), even)
