"""The four levels as one backend."""

from typing import TYPE_CHECKING

from multikv_contract import Allocator, Index, Options, Plan, Store, Topology, Unsupported
from multikv_reference.index import ScanningIndex
from multikv_reference.plan import plan

if TYPE_CHECKING:
    from torch import Tensor


class ReferenceBackend:
    """numpy and torch are imported only by the levels that need them."""

    name = "reference"
    device = "cpu"
    parallelism = ("pipeline", "dcp")
    features = ("padding", "parts")
    page_layouts = (
        *("token_major", "head_major", "key_major", "value_major"),
        *("channel_major", "history_major"),
    )

    def plan(self, topology: Topology, options: Options) -> Plan:
        return plan(topology, options)

    def index(self, topology: Topology, plan: Plan) -> Index:
        return ScanningIndex(topology, plan)

    def allocator(self, plan: Plan, options: Options) -> Allocator:
        from multikv_reference.allocate import ListAllocator

        _require_unsharded(plan)
        return ListAllocator(plan, options)

    def store(self, topology: Topology, plan: Plan, index: Index, memory: "Tensor") -> Store:
        from multikv_reference.store import RowStore

        _require_unsharded(plan)
        return RowStore(topology, plan, index, memory)


def _require_unsharded(plan: Plan) -> None:
    if any(group.shards not in (None, 1) for group in plan.groups):
        raise Unsupported("decode context parallelism is specified for the plan and index only")
