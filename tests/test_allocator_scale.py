"""The optimized allocator with many blocks, requests and steps. Work is counted, never timed."""

import gc
import sys

import pytest

from multikv_contract import Chunk, Group, GroupId, Options, Plan, PoolFull
from multikv_optimized.allocate import TableAllocator
from multikv_optimized.slots import map_slots_with_numpy

GROUPS = (
    Group(caches=("full",), keep="all", block_tokens=4, blocks_per_request=256),
    Group(caches=("window",), keep="window", span=6, block_tokens=2, blocks_per_request=20),
    Group(caches=("ring",), keep="ring", block_tokens=8, blocks_per_request=1),
    Group(caches=("state",), keep="state", block_tokens=8, blocks_per_request=4),
)
OPTIONS = Options(
    policy="published",
    layout="block",
    memory_bytes=2**40,
    max_len=1024,
    step_tokens=32,
    prefix_caching=True,
    draft_tokens=2,
)


def allocator_of(num_blocks, map_slots=None):
    plan = Plan(groups=GROUPS, block_bytes=1, num_blocks=num_blocks, capacity_tokens=0, pages={})
    return TableAllocator(plan, OPTIONS, map_slots)


def prefill(allocator, numbers):
    """Starts a request for each number. No two have a prefix in common."""
    chunks = [Chunk(f"r{number}", (number,) * (1 + number % 19)) for number in numbers]
    for chunk in chunks:
        allocator.admit(chunk.request, chunk.tokens)
    allocator.step(chunks)
    return [chunk.request for chunk in chunks]


def decode(allocator, names):
    return allocator.step([Chunk(name, (7,)) for name in names])


def held(allocator, names):
    tables = [allocator.block_table(name, GroupId(g)) for name in names for g in range(len(GROUPS))]
    return [block for table in tables for block in table if block]


def calls_in(action):
    """How many functions, of Python or of C, the action calls."""
    events = []
    before = sys.getprofile()
    gc.disable()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        action()
    finally:
        sys.setprofile(before)
        gc.enable()
    return events.count("call") + events.count("c_call")


def test_a_thousand_requests_share_a_million_blocks():
    allocator = allocator_of(1_000_000)
    names = prefill(allocator, range(1000))
    for _ in range(10):
        decode(allocator, names)
    blocks = held(allocator, names)
    assert len(set(blocks)) == len(blocks) == 999_999 - allocator.num_free_blocks(GroupId(0))
    for name in names:
        allocator.free(name)
    assert allocator.num_free_blocks(GroupId(0)) == 999_999


def test_a_step_does_the_same_work_whatever_the_pool_and_the_other_requests():
    def work(num_blocks, requests):
        allocator = allocator_of(num_blocks)
        names = prefill(allocator, range(requests))[:50]
        decode(allocator, names)
        return calls_in(lambda: decode(allocator, names))

    assert work(10**4, 50) == work(10**15, 1000)


@pytest.mark.parametrize("leaks", [False, True])
def test_memory_does_not_grow_with_steps_or_finished_requests(growth_per_round, leaks):
    """With `leaks`, each round keeps its request's name, which the measure must see."""
    allocator, kept = allocator_of(200), []

    def serve(number):
        (name,) = prefill(allocator, [number])
        allocator.fork(name, "child")
        allocator.step([Chunk(name, (1, 2, 3), drafts=2), Chunk("child", (4,))])
        allocator.rollback(name, 1)
        allocator.preempt("child")
        allocator.free("child")
        allocator.free(name)
        kept.extend([name] * leaks)

    growth = growth_per_round(serve)
    assert (growth > 32) == leaks, growth


def test_a_step_is_as_wide_as_its_batch_and_outlives_later_events():
    allocator = allocator_of(1000)
    short, long = prefill(allocator, [2, 18])
    step = decode(allocator, [short])
    assert [table.shape for table in step.tables] == [(1, 1), (1, 2), (1, 1), (1, 1)]
    assert {type(length) for length in (*step.starts, *step.ends)} == {int}
    before = [array.tolist() for array in (*step.tables, *step.slots)]
    for _ in range(20):
        decode(allocator, [long, short])
    allocator.free(short)
    assert [array.tolist() for array in (*step.tables, *step.slots)] == before


def test_a_large_batch_that_does_not_fit_changes_nothing():
    refused, untouched = allocator_of(3000), allocator_of(3000)
    names = prefill(refused, range(200))
    prefill(untouched, range(200))
    with pytest.raises(PoolFull):
        refused.step([Chunk(name, (1,) * 32) for name in names])
    decode(refused, names)
    decode(untouched, names)
    assert held(refused, names) == held(untouched, names)


@pytest.mark.parametrize(
    ("first", "second"),
    [((1, 23), (12, 3)), ((0, 0), (0, 2**32)), ((0, 0), (0, sys.hash_info.modulus))],
    ids=["same digits", "same low bits", "same Python hash"],
)
def test_prefixes_that_look_alike_do_not_hit(first, second):
    allocator = allocator_of(1000)
    rest = (5,) * 6
    allocator.admit("filed", first + rest)
    allocator.step([Chunk("filed", first + rest)])
    assert allocator.admit("same", (*first, *rest, 9)) == 8
    assert allocator.admit("other", (*second, *rest, 9)) == 0


def test_slots_of_paged_groups_and_rings_come_from_the_given_function():
    asked = []

    def map_slots(table, starts, ends, block_tokens, ring):
        asked.append((table.dtype, starts.dtype, ends.dtype, block_tokens, ring))
        return map_slots_with_numpy(table, starts, ends, block_tokens, ring)

    prefill(allocator_of(1000, map_slots), [3])
    dtypes = ("int32", "int64", "int64")
    assert asked == [(*dtypes, 4, False), (*dtypes, 2, False), (*dtypes, 8, True)]
