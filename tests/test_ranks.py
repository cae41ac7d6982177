"""Pipeline stages and decode context parallelism: the rules, and faults to catch."""

import json
from dataclasses import replace

import jsonschema
import pytest
import torch

from multikv_conformance.backends.candidate import REFERENCE, Candidate, Completed
from multikv_conformance.cases.ranks import stages_of
from multikv_conformance.cases.topologies import AWKWARD
from multikv_conformance.declared import part_of
from multikv_conformance.golden.check import golden_trial
from multikv_conformance.judges.invariants import check_plan, check_stages
from multikv_conformance.runner.named import Named
from multikv_conformance.suite.ranks import rank_case, rank_checks
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import (
    BadInput,
    Case,
    IncompatiblePages,
    Options,
    OutOfMemory,
    Pipeline,
    Topology,
    UnknownCache,
    Unsupported,
)
from multikv_contract.formats import from_json, json_schema, read_cases, to_json
from multikv_optimized import OptimizedBackend
from multikv_reference import ReferenceBackend
from multikv_reference.index import ScanningIndex
from multikv_reference.ranks import each_stage, stage_caches
from multikv_reference.sizes import ceil_div

BOTH = ("pipeline", "dcp")
OPTIONS = Options(policy="published", layout="block", memory_bytes=5120, max_len=16)
STAGED = replace(OPTIONS, pipeline=Pipeline(layers=(1, 2)))


@pytest.fixture(params=[ReferenceBackend, lambda: OptimizedBackend("numba")], ids=["ref", "opt"])
def backend(request):
    return request.param()


@pytest.fixture
def topology(small):
    return from_json(Topology, small)


def candidate_of(backend):
    return Candidate(Completed(backend, "planted"), ("--backend", "planted"))


def test_stages_share_groups_and_the_least_block_count(backend, topology):
    first, last = (backend.plan(topology, stage) for stage in each_stage(STAGED))
    assert [group.caches for group in first.groups] == [("a",), ()]
    assert [group.caches for group in last.groups] == [("b",), ("s",)]
    assert (first.block_bytes, last.block_bytes) == (256, 512)
    assert first.num_blocks == last.num_blocks == 10
    assert first.capacity_tokens == last.capacity_tokens == 32
    index = backend.index(topology, first)
    assert (index.size, index.num_groups, index.num_published_groups) == (1, 1, 2)
    with pytest.raises(UnknownCache):
        index.find("b")


def test_another_stage_short_of_memory_refuses_this_one(backend, topology):
    pipeline = Pipeline(layers=(1, 2), memory_bytes=(2**20, 6 * 512 - 1))
    with pytest.raises(OutOfMemory):
        backend.plan(topology, replace(OPTIONS, pipeline=pipeline))


def test_a_stage_with_no_cache(backend, topology):
    plan = backend.plan(topology, replace(OPTIONS, pipeline=Pipeline(layers=(3, 1), stage=1)))
    assert (plan.block_bytes, plan.num_blocks, plan.pages, len(plan.groups)) == (0, 6, {}, 2)
    with pytest.raises(UnknownCache):
        _ = backend.index(topology, plan).first_name


@pytest.mark.parametrize(("keep", "span"), [("window", 4), ("chunk", 4), ("ring", None)])
def test_only_full_attention_is_sharded(backend, topology, keep, span):
    full, other, state = topology.caches
    local = replace(other, keep=keep, span=span)
    options = replace(OPTIONS, policy="vllm", dcp_size=3)
    with pytest.raises(IncompatiblePages, match="'b'"):
        backend.plan(Topology(name="t", caches=(full, local, state)), options)
    caches = full, replace(local, replicated=True), state
    plan = backend.plan(Topology(name="t", caches=caches), options)
    assert [group.shards for group in plan.groups] == [3, 1, 1]
    assert plan.groups[0].blocks_per_request == 2


def test_shards_are_refused_by_name_past_the_index(backend, topology):
    options = replace(OPTIONS, dcp_size=2)
    plan, memory = backend.plan(topology, options), torch.empty(5120, dtype=torch.uint8)
    with pytest.raises(Unsupported, match="decode context parallelism"):
        backend.allocator(plan, options)
    with pytest.raises(Unsupported, match="decode context parallelism"):
        backend.store(topology, plan, backend.index(topology, plan), memory)


@pytest.mark.parametrize("level", ["allocate", "store"])
def test_a_stage_with_empty_groups_runs(backend, level):
    whole = Named(AWKWARD, scenario="short").trial(candidate_of(backend))
    options = replace(whole.case.options, pipeline=Pipeline(layers=(1, 1)))
    plan = backend.plan(AWKWARD, options)
    assert not all(group.caches for group in plan.groups)
    part = part_of(AWKWARD, stage_caches(AWKWARD.caches, options).__contains__)
    notes = replace(whole, case=replace(whole.case, topology=part), given_plan=plan).run(level)
    assert notes.seen or notes.served


def drops_empty_groups(topology, options):
    plan = REFERENCE.plan(topology, options)
    return replace(plan, groups=tuple(group for group in plan.groups if group.caches))


def keeps_its_own_blocks(topology, options):
    plan = REFERENCE.plan(topology, options)
    if not (options.pipeline and plan.block_bytes):
        return plan
    return replace(plan, num_blocks=options.memory_bytes // plan.block_bytes)


def plans_the_whole_model(topology, options):
    return REFERENCE.plan(topology, replace(options, pipeline=None))


def regrouped(change):
    def plan(topology, options):
        right = REFERENCE.plan(topology, options)
        groups = (change(group, options) if group.shards else group for group in right.groups)
        return replace(right, groups=tuple(groups))

    return plan


@regrouped
def shards_a_state(group, options):
    return replace(group, shards=options.dcp_size) if group.keep == "state" else group


@regrouped
def shards_a_replica(group, options):
    need = ceil_div(group.blocks_per_request, options.dcp_size)
    return replace(group, blocks_per_request=need) if group.keep == "window" else group


@regrouped
def reserves_the_whole_request(group, options):
    need = ceil_div(options.max_len, group.block_tokens)
    return replace(group, blocks_per_request=need) if group.shards > 1 else group


def counts_empty_groups(topology, plan):
    index = ScanningIndex(topology, plan)
    index.num_groups = len(plan.groups)
    return index


def numbers_groups_without_the_empty(topology, plan):
    index = ScanningIndex(topology, replace(plan, groups=tuple(g for g in plan.groups if g.caches)))
    index.num_published_groups = len(plan.groups)
    return index


def counts_slots_over_all_stages(topology, plan):
    index = ScanningIndex(topology, plan)
    whole = ScanningIndex(topology, REFERENCE.plan(topology, replace(OPTIONS, memory_bytes=2**40)))
    index.entries = [replace(e, slot=whole.resolve(e.name).slot) for e in index.entries]
    return index


@pytest.mark.parametrize(
    ("level", "fault", "words"),
    [
        ("plan", drops_empty_groups, "keeps even a group with no member"),
        ("plan", keeps_its_own_blocks, "is what fits on this stage"),
        ("plan", plans_the_whole_model, "caches of its own layers"),
        ("plan", shards_a_state, "shards: expected 1, got 4"),
        ("plan", shards_a_replica, "blocks_per_request"),
        ("plan", reserves_the_whole_request, "the need of a group that is not sharded"),
        ("index", counts_empty_groups, "is num_published_groups"),
        ("index", numbers_groups_without_the_empty, "group: expected"),
        ("index", counts_slots_over_all_stages, "slot: expected"),
    ],
)
def test_a_planted_fault_is_caught_and_its_case_replays(multikv, save, level, fault, words):
    faulty = type("Faulty", (), {"parallelism": BOTH, level: staticmethod(fault)})()
    with pytest.raises(Mismatch, match=words) as raised:
        [check.run() for check in rank_checks(candidate_of(faulty), Settings(()), level)]
    path = save("failure.json", to_json(raised.value.case))
    assert multikv("golden", "check", path, "--backend", "reference").exit_code == 0
    (saved,) = read_cases(path).values()
    with pytest.raises(Mismatch, match=words):
        golden_trial(saved, candidate_of(faulty)).run(level)


@pytest.mark.parametrize("fault", [drops_empty_groups, keeps_its_own_blocks])
def test_stages_that_disagree_break_an_invariant(topology, fault):
    check_stages([REFERENCE.plan(topology, stage) for stage in each_stage(STAGED)])
    with pytest.raises(Mismatch, match="Invariant 7"):
        check_stages([fault(topology, stage) for stage in each_stage(STAGED)])


@pytest.mark.parametrize(
    ("invariant", "options", "fault"),
    [
        (1, STAGED, plans_the_whole_model),
        (8, replace(OPTIONS, dcp_size=2), shards_a_state),
        (5, replace(OPTIONS, dcp_size=2), regrouped(lambda group, _: replace(group, shards=1))),
        (
            3,
            replace(OPTIONS, pipeline=Pipeline(layers=(1, 2), memory_bytes=(2000, 5120))),
            lambda topology, _: REFERENCE.plan(topology, STAGED),
        ),
    ],
)
def test_the_invariants_of_one_rank(topology, invariant, options, fault):
    check_plan(topology, options, REFERENCE.plan(topology, options))
    with pytest.raises(Mismatch, match=f"Invariant {invariant}"):
        check_plan(topology, options, fault(topology, options))


def test_one_shard_may_be_stated_or_left_out(topology):
    class Terse:
        parallelism = BOTH

        def plan(self, topology, options):
            plan = REFERENCE.plan(topology, options)
            other = {None: 1, 1: None}
            groups = (replace(g, shards=other.get(g.shards, g.shards)) for g in plan.groups)
            return replace(plan, groups=tuple(groups))

    for size in (1, 2):
        Named(topology, options={"dcp_size": size}).trial(candidate_of(Terse())).run("plan")


def test_only_what_is_declared_is_checked():
    class Old(ReferenceBackend):
        def plan(self, topology, options):
            return plans_the_whole_model(topology, options)

    class OnlyShards(Old):
        parallelism = ("dcp",)

    assert list(rank_checks(candidate_of(Old()), Settings(()), "plan")) == []
    first, *_ = rank_checks(candidate_of(OnlyShards()), Settings(()), "plan")
    assert first.run().seen["cases"] == 1


@pytest.mark.parametrize("layers", [(1, 2), (0, 3)])
def test_a_golden_file_of_a_rank(multikv, save, topology, layers):
    options = replace(OPTIONS, pipeline=Pipeline(layers=layers), dcp_size=2)
    path = save("rank.json", to_json(Case(topology=topology, options=options)))
    assert multikv("golden", "update", path).exit_code == 0
    (case,) = read_cases(path).values()
    assert [group["shards"] for group in case.expect["plan"]["groups"]] == [2, 1]
    assert case.expect["index"]["num_groups"] == layers[0]
    assert multikv("golden", "check", path, "--backend", "optimized").exit_code == 0
    with pytest.raises(BadInput, match="waste_at_most: is a figure of a whole model"):
        replace(case, expect={"waste_at_most": 2.0})


def test_cases_survive_json_and_its_schema():
    validator = jsonschema.Draft202012Validator(json_schema(Case))
    for seed in range(10):
        for case in stages_of(rank_case(str(seed), ("vllm",), ("block",), (), BOTH)):
            validator.validate(written := json.loads(json.dumps(to_json(case))))
            assert from_json(Case, written) == case


@pytest.mark.parametrize(
    ("options", "events", "message"),
    [
        ({"pipeline": {"layers": []}}, [], "options.pipeline.layers: is empty"),
        (
            {"pipeline": {"layers": [1, 2], "stage": 2}},
            [],
            "stage: is 2, and the stages are 0 to 1",
        ),
        ({"pipeline": {"layers": [1, 2], "memory_bytes": ["1GiB"]}}, [], "1 items for 2 stages"),
        ({"pipeline": {"layers": [1] * 257}}, [], "more than the limit of 256"),
        ({"dcp_size": 0}, [], "options.dcp_size: must be greater than 0"),
        ({"dcp_size": 2}, [{"op": "free", "request": "a"}], "options.dcp_size: is for the levels"),
    ],
)
def test_bad_input(small, options, events, message):
    case = {
        "multikv": 1,
        "topology": small,
        "options": to_json(OPTIONS) | options,
        "events": events,
    }
    with pytest.raises(BadInput, match=message):
        from_json(Case, case)
