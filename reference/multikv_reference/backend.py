"""The four levels as one backend."""

from typing import TYPE_CHECKING

from multikv_contract import Allocator, Index, Options, Plan, Store, Topology
from multikv_reference.index import ScanningIndex
from multikv_reference.plan import plan

if TYPE_CHECKING:
    from torch import Tensor


class ReferenceBackend:
    """numpy and torch are imported only by the levels that need them."""

    name = "reference"
    device = "cpu"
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

        return ListAllocator(plan, options)

    def store(self, topology: Topology, plan: Plan, index: Index, memory: "Tensor") -> Store:
        from multikv_reference.store import RowStore

        return RowStore(topology, plan, index, memory)
