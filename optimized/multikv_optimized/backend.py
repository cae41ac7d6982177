"""The optimized backend. Each level imports only what it needs, and only when it is first used."""

from functools import cached_property
from typing import TYPE_CHECKING, Literal

from multikv_contract import Allocator, BadInput, Index, Options, Plan, Store, Topology, Unsupported
from multikv_contract.errors import suggestion
from multikv_optimized import paths

if TYPE_CHECKING:
    from torch import Tensor

    from multikv_optimized.kernels.protocol import Kernels


class OptimizedBackend:
    """Every level, fast. `path` chooses the store's kernels: by default, the fastest that can run.

    With the `precision` "cache", Triton's attention and selection round as serving engines do: on a
    cache of 16 bits or fewer, their operands and results have 16 bits.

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
    precision = "float32"

    def __init__(
        self, path: paths.Path | None = None, *, precision: Literal["float32", "cache"] = "float32"
    ) -> None:
        if path is not None:
            _require_one_of(paths.PATHS, path, "path")
        _require_one_of(("float32", "cache"), precision, "precision")
        self.precision = precision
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
        name = paths.NAMES[self.path] if self.path else "optimized (no kernels)"
        return f"{name[:-1]}, 16-bit)" if self._rounds else name

    @property
    def _rounds(self) -> bool:
        return self.precision == "cache" and self.path in ("interpreter", "cuda")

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
        kernels = self._kernels()
        _refuse_shards(plan, "store")
        if memory.device.type != self.device:
            raise BadInput(f"is on {memory.device}, and must be on {self.device}", "memory")
        if memory.is_cuda and (reason := paths.too_old(memory.device.index)):
            raise Unsupported(reason)
        from multikv_optimized.store import PoolStore

        return PoolStore(topology, plan, index, memory, kernels, self._rounds)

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


def _require_one_of(words: tuple[str, ...], given: object, field: str) -> None:
    if given not in words:
        cause = f"{given!r} is not one of {', '.join(words)}"
        raise BadInput(cause + suggestion(str(given), words), field)


def _refuse_shards(plan: Plan, level: str) -> None:
    if max(group.shards or 1 for group in plan.groups) > 1:
        raise Unsupported(f"the {level} does not have decode context parallelism")
