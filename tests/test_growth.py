"""`golden check` on ten times the tokens or the caches does at most fifteen times the work."""

import json
import time
from random import Random

import pytest

from multikv_conformance.answers import index_answer
from multikv_conformance.bounds import require_bounded
from multikv_conformance.judges.index import compare_index
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Case, Chunk, GroupId
from multikv_contract.formats import from_json
from multikv_reference import ReferenceBackend

REFERENCE = ReferenceBackend()

KINDS = (
    {"kind": "kv", "heads": 1, "key_dim": 4, "dtype": "float32"},
    {"kind": "kv", "heads": 1, "key_dim": 4, "dtype": "float32", "keep": "window", "span": 128},
    {"kind": "state", "tensors": [{"shape": [128], "dtype": "float32"}]},
)


def case(caches, groups, events, **options):
    topology = {"multikv": 1, "name": "growing", "caches": caches, "groups": groups}
    options = {"policy": "published", "layout": "block", "memory_bytes": 2**50} | options
    return {"multikv": 1, "topology": topology, "options": options, "events": events}


def cache(number):
    return {"name": f"c{number}", "layer": number, "block_tokens": 16} | KINDS[number % len(KINDS)]


def step(request, tokens):
    return {"op": "step", "chunks": [{"request": request, "tokens": tokens}]}


def long_prompt(tokens, chunk=2048, decodes=20):
    """A prefill in chunks and some decoding; then requests that share all of it, and half."""
    prompt = Random(0).choices(range(50_000), k=tokens)
    events = [{"op": "admit", "request": "a", "prompt": prompt}]
    events += [step("a", prompt[start : start + chunk]) for start in range(0, tokens, chunk)]
    events += [step("a", [token]) for token in range(decodes)]
    events += [{"op": "admit", "request": "b", "prompt": [*prompt, 7]}, step("b", [7])]
    half = prompt[: tokens // 2]
    events += [{"op": "admit", "request": "c", "prompt": half + half}]
    events += [{"op": "free", "request": name} for name in "abc"]
    caches = [cache(number) for number in range(len(KINDS))]
    groups = [[each["name"]] for each in caches]
    return case(caches, groups, events, max_len=2 * tokens, step_tokens=chunk, prefix_caching=True)


def many_caches(count, groups, **options):
    """`groups` is a multiple of the kinds. A short request runs, forks and decodes."""
    caches = [cache(number) for number in range(count)]
    names = [[each["name"] for each in caches[first::groups]] for first in range(groups)]
    events = [{"op": "admit", "request": "a", "prompt": [1, 2, 3]}, step("a", [1, 2, 3])]
    events += [{"op": "fork", "request": "a", "child": "b"}, step("b", [4])]
    return case(caches, names, events, max_len=64, prefix_caching=True, **options)


def planned(value):
    read = from_json(Case, value)
    return read, REFERENCE.plan(read.topology, read.options)


@pytest.fixture
def checking(multikv, save, lines_run):
    """The lines that `golden check` runs on a recorded case, and the case's expected values."""

    def work(value, backend):
        path = save("g.json", value)
        multikv("golden", "update", path)  # so much memory leaves the store out
        expect = json.loads(path.read_text())["expect"]
        assert list(expect) == ["plan", "index", "allocate"]

        def check():
            assert multikv("golden", "check", path, "--backend", backend).exit_code == 0

        check()  # imports, and builds the validators
        return lines_run(check), expect

    return work


@pytest.mark.parametrize("backend", ["reference", "optimized"])
def test_ten_times_the_tokens(checking, backend):
    (short, _), (long, expect) = (checking(long_prompt(n, 512), backend) for n in (1024, 10240))
    assert [each["hit"] for each in expect["allocate"] if "hit" in each] == [0, 10240, 5120]
    assert long <= 15 * short


@pytest.mark.parametrize("backend", ["reference", "optimized"])
@pytest.mark.parametrize("layout", ["block", "layer", "pools"])
@pytest.mark.parametrize("groups", [3, None], ids=["three groups", "a group each"])
def test_ten_times_the_caches(checking, backend, layout, groups):
    cases = (many_caches(count, groups or count, layout=layout) for count in (30, 300))
    (few, _), (many, _) = (checking(each, backend) for each in cases)
    assert many <= 15 * few


def test_explaining_a_wrong_slot_among_ten_times_the_caches(lines_run):
    def work(count):
        read, plan = planned(many_caches(count, 3))
        index = REFERENCE.index(read.topology, plan)
        expected = index_answer(index)
        expected["entries"][0]["slot"] = 1

        def explain():
            with pytest.raises(Mismatch, match="slot: expected 1, got 0"):
                compare_index(expected, index)

        return lines_run(explain)

    assert work(600) <= 15 * work(60)


@pytest.mark.parametrize("groups", [[0], [0, 1], [0, 1, 2]])
def test_finding_a_hit_that_ends_at_an_evicted_block(lines_run, groups):
    def work(tokens):
        value = long_prompt(tokens)
        value["topology"] |= {"caches": list(map(cache, groups))}
        value["topology"] |= {"groups": [[f"c{number}"] for number in groups]}
        read, plan = planned(value)
        allocator, prompt = REFERENCE.allocator(plan, read.options), read.events[0].prompt
        allocator.admit("a", prompt)
        for start in range(0, tokens, 64):
            allocator.step([Chunk("a", prompt[start : start + 64])])
        allocator.pools[0].evict(allocator.block_table("a", GroupId(0))[tokens // 32])
        lines = lines_run(lambda: allocator.admit("b", prompt))
        assert len(allocator.block_table("b", GroupId(0))) == tokens // 32
        return lines

    assert work(10240) <= 15 * work(1024)


def test_the_reference_hides_no_square_in_a_built_in():
    """Copying or hashing each prefix runs no line. It would take a hundred times as long."""

    def seconds(tokens):
        read, plan = planned(long_prompt(tokens))
        allocator, prompt = REFERENCE.allocator(plan, read.options), read.events[0].prompt
        started = time.process_time()
        allocator.admit("a", prompt)
        for start in range(0, tokens, 2048):
            allocator.step([Chunk("a", prompt[start : start + 2048])])
        assert allocator.admit("b", (*prompt, 7)) == tokens
        return time.process_time() - started

    assert any(seconds(60_000) < 40 * seconds(6000) for _ in range(3))


def test_the_limits_let_a_real_prompt_and_many_groups_run():
    read, plan = planned(long_prompt(100_000, chunk=256, decodes=200))
    assert require_bounded(read, plan, "allocate") is None
    read, plan = planned(many_caches(20_000, 20_000))
    assert require_bounded(read, plan, "allocate") is None
