"""Refusals, and a seeded share of the long run."""

from collections import Counter

import pytest

from multikv_conformance.cases.features import FEATURES
from multikv_conformance.runner.soak import one_round
from multikv_conformance.trace.driver import Driver, perform
from multikv_contract import (
    Admit,
    BadEvent,
    Batch,
    Chunk,
    DuplicateRequest,
    Fork,
    Free,
    Options,
    OutOfTurn,
    PoolFull,
    Preempt,
    Resume,
    Rollback,
    RollbackTooFar,
    TooLong,
    Topology,
    UnknownRequest,
)
from multikv_contract.formats import from_json
from multikv_optimized import OptimizedBackend
from multikv_reference import ReferenceBackend

BACKENDS = pytest.mark.parametrize("backend", [ReferenceBackend(), OptimizedBackend()])
OPTIONS = Options(
    policy="published",
    layout="block",
    memory_bytes=768 * 10,
    max_len=16,
    prefix_caching=True,
    draft_tokens=1,
)
# Then "a" holds three blocks, "d" three and a draft, and three blocks are free and filed.
BEFORE = [
    Admit("gone", (9, 9, 9, 9)),
    Batch((Chunk("gone", (9, 9, 9, 9)),)),
    Free("gone"),
    Admit("a", (1, 2, 3, 4, 5)),
    Admit("d", (6,)),
    Admit("waiting", (7,)),
    Preempt("waiting"),
    Batch((Chunk("a", (1, 2, 3)),)),
    Batch((Chunk("a", (4, 5)), Chunk("d", (6, 7), drafts=1))),
]
AFTER = [
    Rollback("d", 1),
    Free("d"),
    Admit("b", (9,) * 5),
    Batch((Chunk("b", (9,)), Chunk("a", (6,)))),
]


@BACKENDS
@pytest.mark.parametrize(
    ("event", "error"),
    [
        (Batch((Chunk("a", (6,)), Chunk("nobody", (1,)))), UnknownRequest),
        (Free("gone"), UnknownRequest),
        (Rollback("a", 6), RollbackTooFar),
        (Rollback("d", 2), RollbackTooFar),
        (Batch((Chunk("a", (0,) * 12),)), TooLong),
        (Admit("new", (0,) * 17), TooLong),
        (Batch((Chunk("a", (0,) * 11, drafts=1),)), PoolFull),
        (Admit("new", (9,) * 16), PoolFull),
        (Admit("a", (1,)), DuplicateRequest),
        (Fork("a", "d"), DuplicateRequest),
        (Fork("d", "new"), OutOfTurn),
        (Resume("a"), OutOfTurn),
        (Batch((Chunk("waiting", (7,)),)), OutOfTurn),
        (Batch((Chunk("a", (6,)), Chunk("a", (7,)))), BadEvent),
    ],
    ids=str,
)
def test_a_refusal_has_a_name_and_changes_nothing(backend, small, event, error):
    plan = backend.plan(from_json(Topology, small), OPTIONS)
    refused, untouched = (Driver(plan, backend.allocator(plan, OPTIONS)) for _ in range(2))
    for driver in (refused, untouched):
        assert not [e for e in BEFORE if "error" in driver.apply(e).outcome]
    with pytest.raises(error):
        perform(refused.allocator, event)
    later = [[driver.apply(e).outcome for e in AFTER] for driver in (refused, untouched)]
    assert later[0] == later[1]
    assert later[0][2]["hit"] == 4  # nothing was evicted on the way to the refusal


@BACKENDS
def test_there_is_no_hit_without_prefix_caching_even_where_it_needs_no_block(backend, small):
    cache = small["caches"][0] | {"keep": "chunk", "span": 4}
    topology = from_json(Topology, small | {"caches": [cache], "groups": [["a"]]})
    options = Options(policy="published", layout="block", memory_bytes=2**16, max_len=16)
    assert backend.allocator(backend.plan(topology, options), options).admit("a", range(9)) == 0


def test_a_seeded_share_of_the_long_run_reaches_every_feature():
    counts = Counter()
    for seed in range(3):
        result = one_round("optimized:numba", seed)
        assert (result.status, result.finding) == ("passed", None)
        counts.update(result.notes.seen)
    assert counts["events"] > 20_000
    assert [feature for feature in FEATURES if not counts[feature]] == []
