"""A candidate: the backend under judgement, and what it claims to do."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast, get_args

from multikv_conformance.measures import Offer
from multikv_conformance.verdict.finding import Finding
from multikv_contract import (
    LEVELS,
    Ability,
    Allocator,
    Backend,
    Case,
    Index,
    Layout,
    Level,
    Options,
    Plan,
    Serving,
    Store,
    Topology,
    Unsupported,
    trace,
)
from multikv_reference import ReferenceBackend
from multikv_reference.scheduler import ListScheduler

if TYPE_CHECKING:
    from torch import Tensor

REFERENCE = ReferenceBackend()
METHODS: dict[Level, str] = {
    "plan": "plan",
    "index": "index",
    "allocate": "allocator",
    "store": "store",
}


class Completed:
    """A backend with any subset of the levels. The reference supplies the others."""

    def __init__(self, part: Any, name: str) -> None:
        self.part, self._name = part, name
        has = [level for level, method in METHODS.items() if hasattr(part, method)]
        has += ["allocate"] if hasattr(part, "scheduler") else []
        self.levels: tuple[Level, ...] = tuple(getattr(part, "levels", (*has, "forward")))

    @property
    def name(self) -> str:
        return str(getattr(self.part, "name", self._name))

    @property
    def device(self) -> str:
        return str(getattr(self._source("store"), "device", "cpu"))

    @property
    def schedules(self) -> bool:
        """Whether its allocate level is a scheduler. Later levels then use the reference's."""
        return "allocate" in self.levels and hasattr(self.part, "scheduler")

    @property
    def offer(self) -> Offer:
        """That of its own scheduler, or of the reference's over its allocator."""
        if not self.schedules:
            return Offer(get_args(Ability), {})
        return Offer(getattr(self.part, "abilities", ()), getattr(self.part, "settings", {}))

    def plan(self, topology: Topology, options: Options) -> Plan:
        return self._source("plan").plan(topology, options)

    def index(self, topology: Topology, plan: Plan) -> Index:
        return self._source("index").index(topology, plan)

    def allocator(self, plan: Plan, options: Options) -> Allocator:
        return (REFERENCE if self.schedules else self._source("allocate")).allocator(plan, options)

    def scheduler(
        self, topology: Topology, plan: Plan, options: Options, serving: Serving
    ) -> trace.Scheduler:
        if self.schedules:
            return cast(trace.Scheduler, self.part.scheduler(topology, plan, options, serving))
        allocator = self.allocator(plan, options)
        if hasattr(allocator, "next_pass"):
            raise Unsupported("the allocator stands behind a scheduler that multikv cannot reach")
        return ListScheduler(allocator, plan, options, serving)

    def store(self, topology: Topology, plan: Plan, index: Index, memory: "Tensor") -> Store:
        return self._source("store").store(topology, plan, index, memory)

    def _source(self, level: Level) -> Backend:
        source: Backend = self.part if level in self.levels else REFERENCE
        return source


@dataclass(frozen=True)
class Candidate:
    """`arguments` select it on the command line. A `slow` one gets a small share of the suite.

    A backend may declare `levels`, `policies`, `layouts`, and `block_ids = "own"`.
    """

    backend: Completed
    arguments: tuple[str, str]
    slow: bool = False

    @property
    def levels(self) -> list[Level]:
        return [level for level in LEVELS if level in self.backend.levels]

    @property
    def policies(self) -> tuple[str, ...]:
        return self._declared("policies", ("published", "vllm", "optimal"))

    @property
    def layouts(self) -> tuple[str, ...]:
        return self._declared("layouts", get_args(Layout))

    @property
    def is_engine(self) -> bool:
        """Whether it is reached through the protocol."""
        return self.arguments[0] == "--exec"

    @property
    def own_block_ids(self) -> bool:
        return getattr(self.backend.part, "block_ids", None) == "own"

    @property
    def stopped(self) -> bool:
        """Whether its process has ended, so that every further check is a skip."""
        return bool(getattr(self.backend.part, "stopped", False))

    def require(self, options: Options) -> None:
        """A backend is asked only about the policies and layouts that it declares."""
        if options.policy not in self.policies:
            raise Unsupported(f"the backend does not have the policy {options.policy}")
        if options.layout not in self.layouts:
            raise Unsupported(f"the backend does not have the layout {options.layout}")

    def known_failure(self, case: Case, finding: Finding) -> str | None:
        """An adapter of ours may know a failure of its engine by its input and its symptom."""
        knows = getattr(self.backend.part, "known_failure", None)
        return knows and knows(case, finding)

    def close(self) -> None:
        """Ends the backend's process, if it has one."""
        if hasattr(self.backend.part, "close"):
            self.backend.part.close()

    def _declared(self, what: str, default: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(getattr(self.backend.part, what, default))


THE_REFERENCE = Candidate(Completed(REFERENCE, "reference"), ("--backend", "reference"))


class ScheduledReference:
    """The reference's scheduler as an engine's own: `--backend reference:scheduler`."""

    levels, abilities = ("allocate",), get_args(Ability)
    scheduler = staticmethod(THE_REFERENCE.backend.scheduler)
