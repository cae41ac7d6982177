"""An engine in another process, as a backend."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, get_args

from multikv_conformance.backends.protocol import VERSION
from multikv_conformance.backends.protocol.allocate import open_allocator
from multikv_conformance.backends.protocol.connection import Connection
from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_conformance.backends.protocol.fields import Field
from multikv_conformance.backends.protocol.index import AskedIndex, ListedIndex, index_json
from multikv_conformance.backends.protocol.messages import in_full, topology_json
from multikv_conformance.backends.protocol.scheduler import EngineScheduler
from multikv_conformance.backends.protocol.sequences import EngineSequences
from multikv_contract import (
    LEVELS,
    Allocator,
    Group,
    IncompatiblePages,
    Index,
    Layout,
    Options,
    OutOfMemory,
    Page,
    Plan,
    Policy,
    Serving,
    Store,
    Topology,
    Unsupported,
)
from multikv_contract.workload import Setting

if TYPE_CHECKING:
    from torch import Tensor

_SETTINGS = dict[str, tuple[Setting, ...]]
_NAMED_POLICIES = tuple(policy for policy in get_args(Policy) if policy != "own")


class EngineBackend:
    """Starts `command`, and declares what its hello does.

    An engine keeps one index, one allocator and one store: a new one replaces the last.
    """

    device = "cpu"
    allocator_takes_topology = True

    def __init__(self, command: str) -> None:
        self.connection = Connection(command)
        try:
            self._greet()
        except BaseException as error:
            self.connection.stop()
            if isinstance(error, ProtocolError) and not error.log:
                difference = f"in its hello, {error.difference}"
                raise self.connection.failure(difference, error.rule) from None
            raise

    def _greet(self) -> None:
        try:
            hello = self.connection.ask("hello", {"protocol": VERSION})
        except Unsupported as refusal:
            rule = f"An engine speaks protocol {VERSION}."
            raise self.connection.failure(f"it refused hello: {refusal}", rule) from None
        self.name = hello["name"].text()
        self.levels = _known(hello["levels"], LEVELS)
        self.runs_models = "forward" in self.levels
        if "store" in self.levels and not self.runs_models:
            self.levels += ("forward",)  # multikv's models, over the engine's store
        if "plan" in self.levels:
            self.policies = _known(hello["policies"], get_args(Policy))
            self.layouts = _known(hello["layouts"], get_args(Layout))
        else:  # the plans are the reference's
            self.policies = _known_or_all(hello["policies"], _NAMED_POLICIES)
            self.layouts = _known_or_all(hello["layouts"], get_args(Layout))
        self.parallelism = hello["parallelism"].texts() if hello["parallelism"] else ()
        self.block_ids = hello["block_ids"].value
        self.limits = hello["limits"].texts() if hello["limits"] else ()
        self._features = hello["features"].texts() if hello["features"] else ()
        self.features = tuple(word for word in ("padding", "parts") if word in self._features)
        self.precision = hello["precision"].text() if hello["precision"] else "float32"
        self.page_layouts = hello["page_layouts"].texts() if hello["page_layouts"] else ()
        if "scheduler" in self._features:
            self.scheduler = self._scheduler
            self.abilities = hello["abilities"].texts() if hello["abilities"] else ()
        if "sequences" in self._features:
            self.sequences = partial(EngineSequences, self.connection)
        if hello["settings"] and {"scheduler", "sequences"} & {*self._features}:
            self.settings = hello["settings"].record(_SETTINGS)

    def plan(self, topology: Topology, options: Options) -> Plan:
        fields = {"topology": topology_json(topology, self._features), "options": in_full(options)}
        plan = self.connection.ask("plan", fields, (IncompatiblePages, OutOfMemory)).about("pool")
        for number, group in enumerate(plan["groups"].items()):  # so that a failure names its part
            group.about(f"group {number}").record(Group)
        for name in plan["pages"].names():
            plan["pages"][name].about(name).record(Page)
        return plan.record(Plan)

    def index(self, topology: Topology, plan: Plan) -> Index:
        fields = {"topology": topology_json(topology, self._features), "plan": in_full(plan)}
        answer = self.connection.ask("index", fields)
        if "accessors" not in self._features:
            return ListedIndex(answer, topology, plan, self.limits)
        untold = {} if "borrows" in self._features else topology.borrows
        return AskedIndex(answer, topology, plan, self.limits, self.connection, untold)

    def allocator(
        self, plan: Plan, options: Options, topology: Topology | None = None
    ) -> Allocator:
        fields = in_full({"plan": plan, "options": options})
        if topology is not None:
            fields["topology"] = topology_json(topology, self._features)
        return open_allocator(self.connection, fields, len(plan.groups))

    def _scheduler(
        self, topology: Topology, plan: Plan, options: Options, serving: Serving
    ) -> EngineScheduler:
        fields = in_full({"plan": plan, "options": options, "serving": serving})
        fields["topology"] = topology_json(topology, self._features)
        return EngineScheduler(self.connection, fields)

    def store(self, topology: Topology, plan: Plan, index: Index, memory: "Tensor") -> Store:
        """`memory` moves into a file that the engine maps."""
        return self.open_store("store", {}, topology, plan, index, memory)

    def open_store(
        self,
        op: str,
        fields: Mapping[str, object],
        topology: Topology,
        plan: Plan,
        index: Index,
        memory: "Tensor",
    ) -> Store:
        """`op` is `store`, or `model` with its further fields."""
        from multikv_conformance.backends.protocol.store import ConvolvingStore, EngineStore
        from multikv_conformance.memory import share_pool

        path = self.connection.folder / "pool"
        share_pool(memory, path)
        pool = {
            "topology": topology_json(topology, self._features),
            "plan": in_full(plan),
            "index": index_json(index),
            "memory": str(path),
        }
        answer = self.connection.ask(op, {**fields, **pool}, [IncompatiblePages], slow=True)
        if path.stat().st_size < len(memory):  # touching the lost bytes would kill this process
            rule = "An engine opens the pool for reading and writing, and keeps its size."
            raise self.connection.failure(f"asked for {op}, it truncated the pool", rule)
        convolves = "convolve" in self._features and answer["convolves"].value is not False
        return (ConvolvingStore if convolves else EngineStore)(self.connection, index)

    @property
    def stopped(self) -> bool:
        return self.connection.stopped

    def close(self) -> None:
        self.connection.close()


def _known(declared: Field, words: Sequence[str]) -> tuple[str, ...]:
    """Other words may be a later release's, so they are only a gap."""
    known = tuple(word for word in words if word in declared.texts())
    if not known:
        raise declared.wrong(f"some of {', '.join(words)}")
    return (*known, *(word for word in declared.texts() if word not in known))


def _known_or_all(declared: Field, words: Sequence[str]) -> tuple[str, ...]:
    known = [word for word in words if declared and word in declared.texts()]
    return tuple(known or words)
