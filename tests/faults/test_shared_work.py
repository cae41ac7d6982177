"""What backends share of the reference's work, none of them can change for the next."""

from multikv_conformance.backends.candidate import REFERENCE
from multikv_conformance.cases.topologies import AWKWARD
from multikv_conformance.runner.named import Named


def test_a_plan_that_was_handed_out_and_emptied_is_still_expected_whole():
    named = Named(AWKWARD, scenario="short")
    first = named.trial()
    first.plan.pages.clear()
    second = named.trial()
    assert second.reference_answer == REFERENCE.plan(AWKWARD, second.case.options)
    assert second.case.events == first.case.events
