"""A candidate: the backend under judgement, and what it claims to do."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

from multikv_contract import (
    LEVELS,
    Allocator,
    Backend,
    Index,
    Layout,
    Level,
    Options,
    Plan,
    Store,
    Topology,
    Unsupported,
)
from multikv_reference import ReferenceBackend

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
        self.levels: tuple[Level, ...] = tuple(getattr(part, "levels", (*has, "forward")))

    @property
    def name(self) -> str:
        return str(getattr(self.part, "name", self._name))

    @property
    def device(self) -> str:
        return str(getattr(self._source("store"), "device", "cpu"))

    def plan(self, topology: Topology, options: Options) -> Plan:
        return self._source("plan").plan(topology, options)

    def index(self, topology: Topology, plan: Plan) -> Index:
        return self._source("index").index(topology, plan)

    def allocator(self, plan: Plan, options: Options) -> Allocator:
        return self._source("allocate").allocator(plan, options)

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

    def close(self) -> None:
        """Ends the backend's process, if it has one."""
        if hasattr(self.backend.part, "close"):
            self.backend.part.close()

    def _declared(self, what: str, default: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(getattr(self.backend.part, what, default))


THE_REFERENCE = Candidate(Completed(REFERENCE, "reference"), ("--backend", "reference"))
