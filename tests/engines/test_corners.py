"""Where vLLM stops, an engine may refuse or give any valid plan; elsewhere it may not."""

from dataclasses import replace
from random import Random

import pytest

from multikv_conformance.answers import plan_answer
from multikv_conformance.backends.candidate import REFERENCE, THE_REFERENCE, Candidate, Completed
from multikv_conformance.backends.vllm.known import REPRODUCERS
from multikv_conformance.cases.corners import is_corner
from multikv_conformance.cases.generated import generated_case
from multikv_conformance.golden.check import load_cases
from multikv_conformance.measures import plan_or_refusal
from multikv_conformance.runner.named import Named
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Case, IncompatiblePages, Unsupported
from multikv_models.miniatures import MINIATURES
from multikv_optimized import OptimizedBackend


class Refuses:
    def plan(self, topology, options):
        raise IncompatiblePages("no")


ENGINE = Candidate(Completed(Refuses(), "refuses"), ("--exec", "refuses"))


@pytest.mark.parametrize(
    "kind", ["empty-part", "lost-caches", "padded-page-grown", "page-without-row"]
)
@pytest.mark.parametrize("way", ["--exec", "--backend"])
def test_a_refusal_in_a_corner_is_a_skip(kind, way):
    (case,) = load_cases(REPRODUCERS / f"{kind}.json").values()
    with pytest.raises(Unsupported, match="refused"):
        Trial(
            Case(topology=case.topology, options=case.options), replace(ENGINE, arguments=(way, ""))
        ).run("plan")


@pytest.mark.parametrize("name", MINIATURES)
def test_no_miniature_is_a_corner(name):
    trial = Named(MINIATURES[name].topology, "vllm").trial(ENGINE)
    assert not is_corner(trial.case)
    with pytest.raises(Mismatch):
        trial.run("plan")


def test_our_two_backends_agree_even_there():
    cases = (
        generated_case(Random(n), ["vllm"], ["block", "layer"], runs=False) for n in range(900)
    )
    corners = list(filter(is_corner, cases))
    assert len(corners) > 30
    for case in corners:
        ours = (plan_or_refusal(backend, case) for backend in (REFERENCE, OptimizedBackend()))
        assert plan_answer(next(ours)) == plan_answer(next(ours))


def test_pages_that_overlap_by_the_policy_s_own_rule_are_no_pass():
    (case,) = load_cases(REPRODUCERS / "overlapping-strides.json").values()
    with pytest.raises(Unsupported, match="overlaps these pages"):
        Trial(Case(topology=case.topology, options=case.options), THE_REFERENCE).run("plan")
