"""A named case: a topology, a packing and a scenario."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from multikv_conformance.backends.candidate import THE_REFERENCE, Candidate
from multikv_conformance.cases.topologies import MAX_LEN
from multikv_conformance.measures import memory_for, pools_of
from multikv_conformance.runner.planned import Judge
from multikv_conformance.runner.trial import Trial
from multikv_contract import Case, Event, LatentCache, Layout, Options, Plan, Policy, Topology
from multikv_reference.sizes import page_bytes, round_up

if TYPE_CHECKING:
    from multikv_conformance.cases.scenarios import Scenario
    from multikv_conformance.cases.script import Script

_ROOMY = 2**40 + 12345


@dataclass(frozen=True)
class Named:
    """Without a scenario, it is a case for the plan and index levels.

    A `label` stands for the scenario in its name.
    """

    topology: Topology
    policy: Policy = "published"
    layout: Layout = "block"
    scenario: "str | Scenario | None" = None
    miniature: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    requests: int | None = None
    label: str = ""

    @property
    def name(self) -> str:
        label = self.label or (self.scenario if isinstance(self.scenario, str) else "")
        return "-".join(filter(None, (label, self.policy, self.layout)))

    def trial(self, candidate: Candidate = THE_REFERENCE, judge: Judge = "exact") -> Trial:
        """The memory and the events follow from the plan that the trial will run on."""
        given = {"max_len": MAX_LEN, **self.options}
        options = Options(policy=self.policy, layout=self.layout, memory_bytes=_ROOMY, **given)
        if self.scenario is None:
            return Trial(Case(topology=self.topology, options=options), candidate, judge)

        from multikv_conformance.cases.large import LARGE
        from multikv_conformance.cases.limits import LIMITS
        from multikv_conformance.cases.scenarios import SCENARIOS

        scenario = self.scenario
        if isinstance(scenario, str):
            scenario = (SCENARIOS | LIMITS | LARGE)[scenario]
        options = replace(options, **scenario.options)
        case = Case(miniature=self.miniature, topology=self.topology, options=options)
        roomy = Trial(case, candidate, judge)
        with roomy.judging("plan"):
            memory = memory_for(roomy.packed, self.requests or scenario.requests)
            memory += (len(pools_of(roomy.plan)) - len(pools_of(roomy.packed))) * (
                roomy.plan.block_bytes or 0
            )  # each pool's block 0
        sized = replace(roomy, case=replace(case, options=replace(options, memory_bytes=memory)))
        with sized.judging("plan"):
            plan = sized.plan
        # Only the reference's plan is sure to be hashable.
        written = _events if sized.reference_answer else _events.__wrapped__
        events = written(scenario.write, plan, sized.case.options)
        return replace(sized, case=replace(sized.case, events=events))


@lru_cache(maxsize=1024)
def _events(write: "Callable[[Script], None]", plan: Plan, options: Options) -> tuple[Event, ...]:
    """Every backend and level that runs on the same plan gets the same."""
    from multikv_conformance.cases.script import Script

    script = Script(plan, options)
    write(script)
    return tuple(answer.event for answer in script.answers)


@lru_cache(maxsize=256)
def with_equal_pages(topology: Topology) -> Topology:
    """Every page padded to one size, so that `layer` and vLLM's uniform rule hold any model."""
    size = round_up(max(page_bytes(cache) for cache in topology.caches), 16)
    plain = (replace(c, page_align=1) if isinstance(c, LatentCache) else c for c in topology.caches)
    caches = tuple(replace(cache, page_bytes=size, stride_align=1) for cache in plain)
    return replace(topology, caches=caches)
