"""A backend's store on dirty memory, ready to run steps."""

import mmap
import tempfile

import torch

from multikv_conformance.judges.allocate import Stepped
from multikv_contract import Backend, Options, Plan, Topology

_NAN = 0xFF  # in every floating dtype
_MOST_FILLED = 2**28


class DirtyStore:
    """Memory starts as NaN. A recycled block is NaN again if its id is odd, and stale if even."""

    def __init__(self, backend: Backend, topology: Topology, options: Options, plan: Plan) -> None:
        self._plan, size = plan, options.memory_bytes
        if size <= _MOST_FILLED or backend.device != "cpu":
            self._memory = torch.full((size,), _NAN, dtype=torch.uint8, device=backend.device)
        else:  # the system backs only the pages that are touched
            self._memory = torch.frombuffer(_sparse(size), dtype=torch.uint8)
        self.index = backend.index(topology, plan)
        self.store = backend.store(topology, plan, self.index, self._memory)

    def begin(self, stepped: Stepped) -> None:
        self.store.begin(stepped.step)
        for group, block in stepped.fresh:
            for name in self._plan.groups[group].caches if block % 2 else ():
                page = self._plan.pages[name]
                start = page.offset + block * page.stride
                self._memory[start : start + page.bytes] = _NAN


def _sparse(size: int) -> mmap.mmap:
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)
