"""Ranks through the protocol, under a policy of the engine's own, and in shrinking."""

from dataclasses import replace

import pytest

from multikv_conformance.backends.candidate import REFERENCE, Candidate, Completed
from multikv_conformance.cases.shrink import FEW_CACHES, shrink
from multikv_conformance.cases.topologies import AWKWARD
from multikv_conformance.runner.named import Named
from multikv_conformance.runner.scope import declared_scope
from multikv_conformance.suite.ranks import rank_checks
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Pipeline, Unsupported
from multikv_models.miniatures import MINIATURES
from multikv_optimized import OptimizedBackend


@pytest.mark.parametrize("level", ["plan", "index"])
def test_an_engine_that_declares_ranks_is_checked(served, level):
    engine = served(OptimizedBackend("numba"))
    first, *_ = rank_checks(engine, Settings(()), level)
    assert first.run().seen["cases"] == 8
    Named(AWKWARD, options={"pipeline": Pipeline(layers=(0, 9))}).trial(engine).run(level)


@pytest.mark.parametrize("options", [{"pipeline": Pipeline(layers=(1, 1))}, {"dcp_size": 2}])
@pytest.mark.parametrize("level", ["plan", "index"])
def test_an_older_engine_is_never_asked(served, options, level):
    asked = []
    engine = served(REFERENCE, lambda request, _: asked.append(request["op"]))
    with pytest.raises(Unsupported, match="does not declare the parallelism"):
        Named(AWKWARD, options=options).trial(engine).run(level)
    assert asked == ["hello"]
    assert list(rank_checks(engine, Settings(()), level)) == []
    scope = declared_scope(engine, [level])
    assert ("parallelism pipeline, dcp" in scope.lacks, scope.gaps) == (True, ())


class Unlevelled:
    """Each stage's plan is valid by itself."""

    policies, parallelism = ("vllm", "own"), ("pipeline",)

    def plan(self, topology, options):
        plan = REFERENCE.plan(topology, replace(options, policy="vllm"))
        if not (options.pipeline and plan.block_bytes):
            return plan
        return replace(plan, num_blocks=options.memory_bytes // plan.block_bytes)


@pytest.mark.parametrize(("policy", "rule"), [("own", "Invariant 7"), ("vllm", "this stage")])
def test_unlevelled_stages_fail_and_shrink(policy, rule):
    options = {"pipeline": Pipeline(layers=(4, 11, 10, 20))}
    named = Named(MINIATURES["glm-deep"].topology, policy, options=options)
    trial = named.trial(Candidate(Completed(Unlevelled(), "planted"), ("--backend", "planted")))
    with pytest.raises(Mismatch, match=rule) as raised:
        trial.run("plan")
    small = shrink(raised.value, trial.failure_of)
    assert rule in str(small)
    assert len(small.case.topology.caches) <= FEW_CACHES
    assert len(small.case.options.pipeline.layers) == 2
