"""Where vLLM stops, an engine may refuse or give any valid plan; elsewhere it may not."""

import pytest

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.backends.vllm.known import REPRODUCERS
from multikv_conformance.cases.corners import is_corner
from multikv_conformance.golden.check import load_cases
from multikv_conformance.runner.named import Named
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Case, IncompatiblePages, Unsupported
from multikv_models.miniatures import MINIATURES


class Refuses:
    def plan(self, topology, options):
        raise IncompatiblePages("no")


ENGINE = Candidate(Completed(Refuses(), "refuses"), ("--exec", "refuses"))


@pytest.mark.parametrize(
    "kind", ["empty-part", "lost-caches", "padded-page-grown", "page-without-row"]
)
def test_a_refusal_in_a_corner_is_a_skip(kind):
    (case,) = load_cases(REPRODUCERS / f"{kind}.json").values()
    with pytest.raises(Unsupported, match="refused"):
        Trial(Case(topology=case.topology, options=case.options), ENGINE).run("plan")


@pytest.mark.parametrize("name", MINIATURES)
def test_no_miniature_is_a_corner(name):
    trial = Named(MINIATURES[name].topology, "vllm").trial(ENGINE)
    assert not is_corner(trial.case)
    with pytest.raises(Mismatch):
        trial.run("plan")
