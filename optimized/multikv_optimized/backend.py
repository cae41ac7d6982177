"""The optimized backend. Each level imports only what it needs, and only when it is first used."""

from functools import cached_property
from typing import TYPE_CHECKING

from multikv_contract import Allocator, BadInput, Index, Options, Plan, Store, Topology, Unsupported
from multikv_contract.errors import suggestion
from multikv_optimized import paths

if TYPE_CHECKING:
    from torch import Tensor

    from multikv_optimized.kernels.protocol import Kernels


class OptimizedBackend:
    """Every level, fast. `path` chooses the store's kernels: by default, the fastest that can run.

    >>> OptimizedBackend("numba").name
    'optimized (numba)'
    """

    page_layouts = (
        "token_major",
        "head_major",
        "key_major",
        "value_major",
        "channel_major",
        "history_major",
    )
    parallelism = ("pipeline", "dcp")
    features = ("padding", "parts")

    def __init__(self, path: paths.Path | None = None) -> None:
        if path is not None and path not in paths.PATHS:
            cause = f"{path!r} is not one of {', '.join(paths.PATHS)}"
            raise BadInput(cause + suggestion(str(path), paths.PATHS), "path")
        if path == "interpreter":
            paths.ask_for_interpreter()
        self._asked = path

    @cached_property
    def path(self) -> paths.Path | None:
        """The path of the store's kernels, or None if none was asked for and none can run."""
        path = self._asked or paths.best_path()
        if path == "interpreter":
            paths.ask_for_interpreter()
        return path

    @property
    def name(self) -> str:
        return paths.NAMES[self.path] if self.path else "optimized (no kernels)"

    @property
    def device(self) -> str:
        return "cuda" if self.path == "cuda" else "cpu"

    def plan(self, topology: Topology, options: Options) -> Plan:
        from multikv_optimized.plan import plan

        return plan(topology, options)

    def index(self, topology: Topology, plan: Plan) -> Index:
        from multikv_optimized.index import HashedIndex

        return HashedIndex(topology, plan)

    def allocator(self, plan: Plan, options: Options) -> Allocator:
        from multikv_optimized.allocate import TableAllocator

        _refuse_shards(plan, "allocator")
        if self.path in ("interpreter", "cuda"):
            self._require_path()
            from multikv_optimized.kernels.gpu.slots import SlotMapper

            return TableAllocator(plan, options, SlotMapper(self.device))
        return TableAllocator(plan, options)

    def store(self, topology: Topology, plan: Plan, index: Index, memory: "Tensor") -> Store:
        _refuse_shards(plan, "store")
        kernels = self._kernels()
        if memory.device.type != self.device:
            raise BadInput(f"is on {memory.device}, and must be on {self.device}", "memory")
        from multikv_optimized.store import PoolStore

        return PoolStore(topology, plan, index, memory, kernels)

    def _kernels(self) -> "type[Kernels]":
        if self._require_path() == "numba":
            from multikv_optimized.kernels.cpu.launch import NumbaKernels

            return NumbaKernels
        from multikv_optimized.kernels.gpu.launch import TritonKernels

        return TritonKernels

    def _require_path(self) -> paths.Path:
        if self.path is None:
            reasons = dict.fromkeys(filter(None, paths.available_paths().values()))
            raise Unsupported(f"no kernels can run here: {'; '.join(reasons)}")
        if self._obstacle:
            raise Unsupported(f"the path {self.path!r} cannot run: {self._obstacle}")
        return self.path

    @cached_property
    def _obstacle(self) -> str | None:
        return paths.obstacle(self.path) if self.path else None


def _refuse_shards(plan: Plan, level: str) -> None:
    if max(group.shards or 1 for group in plan.groups) > 1:
        raise Unsupported(f"the {level} does not have decode context parallelism")
