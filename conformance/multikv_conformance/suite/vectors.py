"""The plan and index cases as vectors, which need no judge but equality. See docs/cpp.md."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from random import Random
from typing import Any

from multikv_conformance.answers import index_answer
from multikv_conformance.backends.candidate import REFERENCE, THE_REFERENCE, Candidate
from multikv_conformance.backends.protocol.messages import in_full, topology_json
from multikv_conformance.cases.generated import generated_case
from multikv_conformance.cases.large import MANY
from multikv_conformance.cases.parts import parts, staged
from multikv_conformance.cases.topologies import AWKWARD
from multikv_conformance.declared import LIMITS, within
from multikv_conformance.runner.planned import Planned, prescribes_overlap
from multikv_conformance.suite.share import SHALLOW, named_cases, usual
from multikv_conformance.verdict.finding import Inapplicable
from multikv_contract import Case, Options, Plan, PlanRefused, Topology
from multikv_contract.fields import FORMAT_VERSION

Vector = dict[str, Any]
_GENERATED = 25  # for each policy and layout


def vectors_for(candidate: Candidate) -> Iterator[Vector]:
    """The candidate only chooses the cases. Every answer is the reference's."""
    for name, case in _cases(candidate):
        if (answer := _one_right_answer(case)) is not None:
            vector = _vector(name, case.topology, case.options, answer)
            yield vector | {"options": in_full(case.options)}
    yield from _stages(candidate)


def _cases(candidate: Candidate) -> Iterator[tuple[str, Case]]:
    for named in named_cases(candidate, False, "plan"):
        if named.topology.name != MANY.name:  # it alone would be most of the file
            yield f"{named.topology.name}/{named.name}", named.trial().case
    for policy, layout, number in product(candidate.policies, candidate.layouts, range(_GENERATED)):
        name = f"generated/{policy}-{layout}-{number}"
        with suppress(Inapplicable):
            random = Random(name)
            yield name, generated_case(random, [policy], [layout], candidate.limits, runs=False)


def _stages(candidate: Candidate) -> Iterator[Vector]:
    """On a pipeline stage a group may have no member. No planner is asked for such a plan."""
    for topology in (AWKWARD, *SHALLOW):
        for named in usual(topology, candidate):
            case = named.trial().case
            if isinstance(plan := _one_right_answer(case), Plan):
                for number, part in enumerate(parts(case.topology)):
                    name = f"{topology.name}/stage-{number}"
                    yield _vector(name, replace(part, name=name), case.options, staged(plan, part))


def _one_right_answer(case: Case) -> Plan | PlanRefused | None:
    return None if prescribes_overlap(case) else Planned(case, THE_REFERENCE).reference_answer


def _vector(name: str, topology: Topology, options: Options, answer: Plan | PlanRefused) -> Vector:
    vector = {
        "multikv": FORMAT_VERSION,
        "name": name,
        "policy": options.policy,
        "layout": options.layout,
        "outside": [limit for limit in LIMITS if not _is_inside(topology, limit)],
        "topology": topology_json(topology, ["borrows"]),
    }
    if isinstance(answer, PlanRefused):
        return vector | {"error": answer.code}
    index = index_answer(REFERENCE.index(topology, answer))
    return vector | {"plan": in_full(answer), "index": index}


def _is_inside(topology: Topology, limit: str) -> bool:
    try:
        return within(topology, [limit]) == topology
    except Inapplicable:
        return False
