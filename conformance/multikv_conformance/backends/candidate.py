"""A candidate: the backend under judgement, and what it claims to do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

from multikv_conformance.declared import (
    LIMITS,
    OPTIONAL_COUNTS,
    OWN_CHOICES,
    PARALLELISM,
    parallelism_of,
    parallelism_used,
    within,
)
from multikv_conformance.measures import Offer
from multikv_conformance.traits import PLAIN, TRAIT_WORDS, Traits
from multikv_conformance.verdict.finding import Finding, Inapplicable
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
    Policy,
    Serving,
    Store,
    Topology,
    Unsupported,
    trace,
)
from multikv_contract.sequences import SequenceCase, Sequences, Setup
from multikv_contract.workload import Setting
from multikv_reference import ReferenceBackend
from multikv_reference.scheduler import ListScheduler

if TYPE_CHECKING:
    from torch import Tensor

Start = Callable[[Setup], Sequences]
Workaround = Callable[[SequenceCase, Start], tuple[SequenceCase, Start]]
REFERENCE = ReferenceBackend()
METHODS: dict[Level, str] = {
    "plan": "plan",
    "index": "index",
    "allocate": "allocator",
    "store": "store",
}
WORDS: dict[str, tuple[str, ...]] = {
    "levels": LEVELS,
    "policies": get_args(Policy),
    "layouts": get_args(Layout),
    "limits": tuple(LIMITS),
    "abilities": get_args(Ability),
    "parallelism": PARALLELISM,
    **TRAIT_WORDS,
}
_UNDECLARED = {
    "policies": ("published", "vllm", "optimal"),
    "layouts": get_args(Layout),
    "abilities": (),
}


class _Counted:
    """An index, with the reference's values for the counts that it does not have."""

    def __init__(self, index: Index, reference: Index, absent: list[str]) -> None:
        self._index = index
        vars(self).update({count: getattr(reference, count) for count in absent})

    def __getattr__(self, name: str) -> object:
        return getattr(self._index, name)


class Completed:
    """A backend with any subset of the levels. The reference supplies the others."""

    def __init__(self, part: Any, name: str) -> None:
        self.part, self._name = part, name
        has = [level for level, method in METHODS.items() if hasattr(part, method)]
        has += ["forward"] if has or hasattr(part, "sequences") else []
        has += ["allocate"] if hasattr(part, "scheduler") else []
        self.levels: tuple[Level, ...] = tuple(getattr(part, "levels", has))
        limits = getattr(part, "limits", ())
        self.limits = tuple(map(str, limits)) if isinstance(limits, tuple | list | set) else ()

    @cached_property
    def traits(self) -> Traits:
        return Traits.of(self.part) if "store" in self.levels else PLAIN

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
    def shows_only_logits(self) -> bool:
        """Whether its forward level is a whole engine, which is given life cycles."""
        return "forward" in self.levels and hasattr(self.part, "sequences")

    @property
    def offer(self) -> Offer:
        """That of its own scheduler, or of the reference's over its allocator."""
        if not self.schedules:
            return Offer(get_args(Ability), {})
        kinds = ("settings", "slow_settings", "tight_settings")
        settings = (getattr(self.part, name, {}) for name in kinds)
        return Offer(getattr(self.part, "abilities", ()), *settings)

    def plan(self, topology: Topology, options: Options) -> Plan:
        try:
            return self._source("plan").plan(topology, options)
        except Unsupported as skip:
            if self._source("plan") is REFERENCE:
                raise Inapplicable(*skip.args) from None
            raise

    def index(self, topology: Topology, plan: Plan) -> Index:
        index = self._source("index").index(topology, plan)
        if absent := [count for count in OPTIONAL_COUNTS if f"no_{count}" in self.limits]:
            return cast(Index, _Counted(index, REFERENCE.index(topology, plan), absent))
        return index

    def allocator(
        self, plan: Plan, options: Options, topology: Topology | None = None
    ) -> Allocator:
        """Only an engine is told the topology: in Python, the method's signature is released."""
        source: Any = REFERENCE if self.schedules else self._source("allocate")
        told = [topology] if getattr(source, "allocator_takes_topology", False) else []
        return cast(Allocator, source.allocator(plan, self._inside_limits(options), *told))

    def scheduler(
        self, topology: Topology, plan: Plan, options: Options, serving: Serving
    ) -> trace.Scheduler:
        if self.schedules:
            options = self._inside_limits(options)
            return cast(trace.Scheduler, self.part.scheduler(topology, plan, options, serving))
        allocator = self.allocator(plan, options, topology)
        if hasattr(allocator, "next_pass"):
            raise Inapplicable("the allocator stands behind a scheduler that multikv cannot reach")
        return ListScheduler(allocator, plan, options, serving)

    def store(self, topology: Topology, plan: Plan, index: Index, memory: "Tensor") -> Store:
        return self._source("store").store(topology, plan, index, memory)

    def sequences(self, folder: Path, setup: Setup) -> Sequences:
        return cast(Sequences, self.part.sequences(folder, setup))

    def _inside_limits(self, options: Options) -> Options:
        caches = options.prefix_caching and "no_prefix_caching" not in self.limits
        return replace(options, prefix_caching=caches)

    def _source(self, level: Level) -> Backend:
        source: Backend = self.part if level in self.levels else REFERENCE
        return source


@dataclass(frozen=True)
class Candidate:
    """`arguments` select it on the command line. A `slow` one gets a small share of the suite.

    A backend may declare `levels`, `policies`, `layouts`, `limits`, and `block_ids = "own"`.
    """

    backend: Completed
    arguments: tuple[str, str]
    slow: bool = False
    label: str = ""
    missing_packages: tuple[str, ...] = ()  # with them it would have the levels store and forward

    @property
    def name(self) -> str:
        return self.label or self.backend.name

    @property
    def levels(self) -> list[Level]:
        return [level for level in LEVELS if level in self.backend.levels]

    @property
    def policies(self) -> tuple[str, ...]:
        return tuple(w for w in self._words("policies") if w in WORDS["policies"])

    @property
    def layouts(self) -> tuple[str, ...]:
        return tuple(w for w in self._words("layouts") if w in WORDS["layouts"])

    @property
    def limits(self) -> tuple[str, ...]:
        return tuple(limit for limit in LIMITS if limit in self.backend.limits)

    @property
    def parallelism(self) -> tuple[str, ...]:
        return tuple(word for word in PARALLELISM if word in self._words("parallelism"))

    @property
    def unknown_words(self) -> list[tuple[str, str]]:
        """Each declaration, and a word in it that means nothing to this release."""
        return [
            (what, w) for what, known in WORDS.items() for w in self._words(what) if w not in known
        ]

    @property
    def is_engine(self) -> bool:
        """Whether it is reached through the protocol."""
        return self.arguments[0] == "--exec"

    @property
    def own_block_ids(self) -> bool:
        is_own = getattr(self.backend.part, "block_ids", None) == "own"
        return is_own or not OWN_CHOICES.isdisjoint(self.limits)

    @property
    def serves_models(self) -> bool:
        """Whether a model would run on more of it than its plan."""
        parts = {"index", "store"} | ({"allocate"} if not self.backend.schedules else set())
        return not parts.isdisjoint(self.levels) or getattr(self.backend.part, "runs_models", False)

    @property
    def implies_forward(self) -> bool:
        """Whether it has that level only because multikv's models can run over its parts."""
        part = self.backend.part
        is_own = getattr(part, "runs_models", hasattr(part, "levels"))
        return not (is_own or self.backend.shows_only_logits)

    @property
    def stopped(self) -> bool:
        """Whether its process has ended, so that every further check is a skip."""
        return bool(getattr(self.backend.part, "stopped", False))

    @property
    def settings(self) -> Mapping[str, Sequence[Setting]]:
        """The engine's own, each with the values to try."""
        return getattr(self.backend.part, "settings", {})

    def is_slow(self, level: Level) -> bool:
        return self.slow or (self.backend.traits.interpreted and level in ("store", "forward"))

    def takes(self, case: Case) -> bool:
        try:
            self.require(case.topology, case.options)
        except Unsupported:
            return False
        return True

    def require(self, topology: Topology, options: Options) -> None:
        """A backend is asked only about what it declares."""
        if within(topology, self.limits) != topology:
            raise Unsupported("the topology lies outside the backend's limits")
        if options.policy not in self.policies:
            raise Unsupported(f"the backend does not have the policy {options.policy}")
        if options.layout not in self.layouts:
            raise Unsupported(f"the backend does not have the layout {options.layout}")
        for word in parallelism_used(topology, options):
            if word not in self.parallelism:
                raise Unsupported(f"the backend does not declare the parallelism {word}")

    def known_failure(self, case: Case, finding: Finding) -> str | None:
        """An adapter of ours may know a failure of its engine by its input and its symptom."""
        knows = getattr(self.backend.part, "known_failure", None)
        return knows and knows(case, finding)

    def workarounds(
        self, case: SequenceCase, finding: Finding
    ) -> Mapping[str, Sequence[Workaround]]:
        """An adapter of ours may know the ways round each failure that a life cycle could meet."""
        knows = getattr(self.backend.part, "workarounds", None)
        return knows(case, finding) if knows else {}

    def close(self) -> None:
        """Ends the backend's process, if it has one."""
        if hasattr(self.backend.part, "close"):
            self.backend.part.close()

    def _words(self, what: str) -> tuple[str, ...]:
        if what in TRAIT_WORDS:
            return self.backend.traits.words(what)
        if what == "parallelism":
            return parallelism_of(self.backend.part)
        if what in ("levels", "limits"):
            return tuple(getattr(self.backend, what))
        return tuple(getattr(self.backend.part, what, _UNDECLARED[what]))


THE_REFERENCE = Candidate(Completed(REFERENCE, "reference"), ("--backend", "reference"))


class ScheduledReference:
    """The reference's scheduler as an engine's own: `--backend reference:scheduler`."""

    levels, abilities = ("allocate",), get_args(Ability)
    scheduler = staticmethod(THE_REFERENCE.backend.scheduler)
