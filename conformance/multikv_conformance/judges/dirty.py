"""A backend's store on dirty memory, ready to run steps."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from multikv_conformance.backends.pool import fill, new_pool
from multikv_conformance.backends.protocol.store import EngineStore
from multikv_conformance.judges.allocate import Stepped
from multikv_contract import Backend, Index, Options, Plan, Store, Topology

_NAN = 0xFF  # in every floating dtype
_MOST_FILLED = 2**28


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
        self._plan, size = plan, options.memory_bytes
        is_sparse = size > _MOST_FILLED and backend.device == "cpu"
        memory = new_pool(size, 0 if is_sparse else _NAN, backend.device)
        self.index = backend.index(topology, plan)
        self.store = (open_store or backend.store)(topology, plan, self.index, memory)
        self._fill = (
            self.store.fill if isinstance(self.store, EngineStore) else partial(fill, memory)
        )

    def begin(self, stepped: Stepped) -> None:
        self.store.begin(stepped.step)
        spans = [
            (page.offset + block * page.stride, page.bytes)
            for group, block in stepped.fresh
            for page in (self._plan.pages[name] for name in self._plan.groups[group].caches)
            if block % 2
        ]
        if spans:
            self._fill(spans, _NAN)
