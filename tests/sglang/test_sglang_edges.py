"""The tight settings take SGLang to its limits, and only a backend that has some gets the edges."""

from dataclasses import replace

import pytest

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.backends.sglang import SglangBackend
from multikv_conformance.cases.edges import EDGES
from multikv_conformance.cases.topologies import latent, published, state
from multikv_conformance.measures import memory_for
from multikv_conformance.runner.explore import Exploration
from multikv_conformance.runner.trial import Trial
from multikv_conformance.suite.catalogue import catalogue
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.finding import Inapplicable
from multikv_contract import Abort, Case, Options, Serving, Submit, Tick, Unsupported, Workload
from multikv_reference.plan import plan

FULL = latent("attn", 0, dim=8, block_tokens=8, keep="all", dtype="bfloat16")
WINDOW = latent("attn", 0, dim=8, block_tokens=1, keep="window", span=9, dtype="bfloat16")


def served(caches, *actions, **settings):
    topology = published("edge", *([cache] for cache in caches))
    fields = {"policy": "published", "layout": "block", "max_len": 32, "draft_tokens": 3}
    options = Options(memory_bytes=2**30, prefix_caching=True, **fields)
    options = replace(options, memory_bytes=memory_for(plan(topology, options), 2))
    workload = Workload(serving=Serving(steps_in_flight=2, settings=settings), actions=actions)
    return Case(topology=topology, options=options, workload=workload)


def edges_of(candidate):
    checks = catalogue(candidate, Settings((candidate.arguments,), levels=("allocate",)))
    return {name for name in EDGES for check in checks if f"workloads-{name}-" in check.name}


def test_only_a_scheduler_with_tight_settings_gets_the_edges(candidate):
    assert edges_of(candidate) == set(EDGES)
    assert not edges_of(load_candidate(("--backend", "reference:scheduler")))


def test_a_crowd_is_retracted_with_no_setting_that_forces_it(real_sglang):
    backend = SglangBackend()
    backend.settings = {}
    plain = Candidate(Completed(backend, "sglang"), ("--backend", "sglang"))
    assert Exploration(plain, "exact", 0).workloads(6, None, EDGES["crowd"][1]).seen["preemptions"]


@pytest.mark.parametrize("algorithm", ["EAGLE", "NGRAM"])
def test_an_answer_runs_to_the_end_of_an_exact_context(candidate, algorithm):
    settings = {"exact_context": True, "speculative_algorithm": algorithm}
    case = served([FULL], Submit("a", (2,) * 26, (3,) * 6), **settings)
    assert Trial(case, candidate).run("allocate").seen["steps"]
    with pytest.raises(Inapplicable, match="end of its context"):
        Trial(served([FULL], Submit("a", (2,) * 27, (3,)), **settings), candidate).run("allocate")


@pytest.mark.parametrize(("prompt", "caches"), [(10, []), (9, [WINDOW])], ids=["old", "unwritten"])
def test_a_state_tracked_twice_is_known_whatever_the_other_slot_holds(candidate, prompt, caches):
    ticks = Tick(), Tick(accept=(1,)), Tick(accept=(3,)), Tick(), Tick()
    first = Submit("a", (2,) * prompt, (3,) * (16 - prompt + len(caches)))
    actions = first, *ticks, Submit("b", (2,) * prompt + (3,) * 8, (4,))
    caches = [*caches, state(1, block_tokens=1)]
    assert Trial(served(caches, *actions), candidate).run("allocate").seen["hits"]
    with pytest.raises(Unsupported, match="state-tracked-twice"):
        Trial(served(caches, *actions, shortest_track=True), candidate).run("allocate")


def test_a_state_tracked_twice_is_known_with_no_drafts(candidate):
    first, second = Submit("a", (2,) * 9, (3,) * 3), Submit("b", (2,) * 9 + (3, 3), (4,))
    actions = first, Tick(), Tick(), Abort("a"), Tick(), second
    case = served([state(0, block_tokens=1)], *actions, shortest_track=True)
    case = replace(case, options=replace(case.options, draft_tokens=0))
    with pytest.raises(Unsupported, match="state-tracked-twice"):
        Trial(case, candidate).run("allocate")
