"""A backend: one implementation of the first four levels. And the fifth, a model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Protocol, get_args

from multikv_contract.allocate import Allocator, Chunk, Step
from multikv_contract.index import Index
from multikv_contract.plan import Options, Plan, Planner
from multikv_contract.store import Store
from multikv_contract.topology import Topology

if TYPE_CHECKING:
    from torch import Tensor

Level = Literal["plan", "index", "allocate", "store", "forward"]
LEVELS: tuple[Level, ...] = get_args(Level)


class Backend(Planner, Protocol):
    """Any method may raise `Unsupported`."""

    @property
    def name(self) -> str:
        """What reports call it."""

    @property
    def device(self) -> str:
        """The torch device of its store's memory and tensors."""

    def index(self, topology: Topology, plan: Plan) -> Index:
        """The index of a plan."""

    def allocator(self, plan: Plan, options: Options) -> Allocator:
        """An allocator with every block free."""

    def store(self, topology: Topology, plan: Plan, index: Index, memory: "Tensor") -> Store:
        """A store over `memory`, a vector of uint8 that may hold anything.

        Raises `IncompatiblePages` if pages of the plan overlap where they must not.
        """


class Model(Protocol):
    """The forward level: a model that keeps every cache in a store."""

    def forward(self, chunks: Sequence[Chunk], step: Step, index: Index, store: Store) -> "Tensor":
        """The logits of a step that the store has begun: [tokens, vocabulary]."""
