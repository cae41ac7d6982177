"""A backend's store on dirty memory, ready to run steps."""

from collections.abc import Callable
from dataclasses import replace
from mmap import PAGESIZE
from typing import cast

from torch import Tensor

from multikv_conformance.judges.allocate import Stepped
from multikv_conformance.judges.relay import Padded
from multikv_conformance.judges.served import ServedStore
from multikv_conformance.memory import MOST_FILLED, new_pool
from multikv_conformance.traits import PLAIN, Traits
from multikv_contract import Backend, Index, Options, Plan, StateTensor, Store, Topology
from multikv_reference import ReferenceBackend

NAN = 0xFF  # in every floating dtype
Opener = Callable[[Topology, Plan, Index, Tensor], Store]


class DirtyStore:
    """Memory starts as NaN. A recycled block is NaN again if its id is odd, and stale if even.

    `topology` has the layouts that the store gets. `open_store` replaces the backend's `store`.
    """

    def __init__(
        self,
        backend: Backend,
        topology: Topology,
        options: Options,
        plan: Plan,
        traits: Traits = PLAIN,
        open_store: Opener | None = None,
    ) -> None:
        self.options, self.plan, self.traits, self.device = options, plan, traits, backend.device
        self.topology = arranged = traits.arranged(topology, options)
        self.memory = memory = new_pool(options.memory_bytes, NAN, backend.device)
        self._soil_huge_pool()
        self.index = backend.index(topology, plan)
        own = (open_store or backend.store)(arranged, plan, self.index, memory)

        def reference() -> Store:
            backend = ReferenceBackend()
            return backend.store(arranged, plan, backend.index(topology, plan), memory)

        self.served = ServedStore(own, reference, self.index, memory, traits)
        pads = "padding" in traits.features and open_store is None
        self.store = cast(Store, Padded(self.served) if pads else self.served)

    def twin(self) -> "DirtyStore":
        """The reference, on memory of its own."""
        plain = replace(PLAIN, features=("parts",))
        return DirtyStore(ReferenceBackend(), self.topology, self.options, self.plan, plain)

    def convolves(self, tensor: StateTensor, turn: int) -> bool:
        """Whether `convolve` continues a history this turn. It takes turns with an own `taps`."""
        has_taps = "taps" in self.served.operations
        return self.served.fuses and "float" in tensor.dtype and not (has_taps and turn // 2 % 2)

    def begin(self, stepped: Stepped) -> None:
        self.store.begin(stepped.step)
        for group, block in stepped.fresh:
            for name in self.plan.groups[group].caches if block % 2 else ():
                self._soil(name, block)

    def _soil_huge_pool(self) -> None:
        """It comes as zeros. If it is huge only for its gaps, its pages can still be NaN."""
        plan = self.plan
        blocks = {n: g.num_blocks or plan.num_blocks or 0 for g in plan.groups for n in g.caches}
        touched = sum(max(plan.pages[name].bytes, PAGESIZE) * n for name, n in blocks.items())
        for name, count in blocks.items() if touched <= MOST_FILLED < len(self.memory) else ():
            for block in range(count):
                self._soil(name, block)

    def _soil(self, name: str, block: int) -> None:
        page = self.plan.pages[name]
        start = page.offset + block * page.stride
        self.memory[start : start + page.bytes] = NAN
