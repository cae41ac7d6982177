"""A backend's store on dirty memory, ready to run steps."""

from collections.abc import Callable

from torch import Tensor

from multikv_conformance.judges.allocate import Stepped
from multikv_conformance.memory import new_pool
from multikv_contract import Backend, Index, Options, Plan, Store, Topology

NAN = 0xFF  # in every floating dtype


class DirtyStore:
    """Memory starts as NaN. A recycled block is NaN again if its id is odd, and stale if even.

    `open_store` stands in for the backend's `store`.
    """

    def __init__(
        self,
        backend: Backend,
        topology: Topology,
        options: Options,
        plan: Plan,
        open_store: Callable[[Topology, Plan, Index, Tensor], Store] | None = None,
    ) -> None:
        self._plan = plan
        self.memory = new_pool(options.memory_bytes, NAN, backend.device)
        self.index = backend.index(topology, plan)
        self.store = (open_store or backend.store)(topology, plan, self.index, self.memory)

    def begin(self, stepped: Stepped) -> None:
        self.store.begin(stepped.step)
        for group, block in stepped.fresh:
            for name in self._plan.groups[group].caches if block % 2 else ():
                page = self._plan.pages[name]
                start = page.offset + block * page.stride
                self.memory[start : start + page.bytes] = NAN
