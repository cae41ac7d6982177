"""A model over a store that rounds to 16 bits.

Rounding can change which rows an indexer selects, so no tolerance holds for the logits. The model
therefore runs on the reference, and each of its calls is also made on the store, and judged.
"""

from functools import partial
from typing import Any, cast

from multikv_conformance.judges.allocate import Stepped
from multikv_conformance.judges.arguments import rounded
from multikv_conformance.judges.dirty import DirtyStore
from multikv_conformance.judges.operations import Result, compare, selected
from multikv_conformance.judges.relay import Relay, slot_of, with_tensors
from multikv_conformance.judges.whereabouts import Whereabouts
from multikv_contract import RecurrentSlot, StateCache, Store


class CallByCall(Relay):
    """Stands in for a `DirtyStore`."""

    device = "cpu"

    def __init__(self, tested: DirtyStore) -> None:
        self._tested, self._twin, self._exact = tested, tested.twin(), tested.twin()
        self.index, self.store, self.fuses = tested.index, cast(Store, self), tested.served.fuses
        caches = {cache.name: cache for cache in tested.topology.caches}
        self._caches = {entry.slot: caches[entry.name] for entry in self.index.entries}

    def begin(self, stepped: Stepped) -> None:
        self._stepped = stepped
        for each in (self._tested, self._twin, self._exact):
            each.begin(stepped)

    def call(self, operation: str, *arguments: Any) -> Any:
        cache = self._caches.get(cast(RecurrentSlot, slot_of(operation, arguments)))
        kept = cache.tensors[arguments[1]] if isinstance(cache, StateCache) else cache
        working = self._tested.traits.working_dtype(kept)
        given = with_tensors(list(arguments), partial(rounded, dtype=working))
        moved = with_tensors(given, lambda numbers: numbers.to(self._tested.device))
        got = getattr(self._tested.store, operation)(*moved)
        expected = getattr(self._twin.store, operation)(*given)
        name = cache.name if cache else "pooled keys"
        where = Whereabouts(self._tested.plan, self._stepped)
        for pair in zip(_results(operation, expected), _results(operation, got), strict=True):
            compare("forward", name, self._stepped.subject, *pair, where, working)
        return getattr(self._exact.store, operation)(*arguments)


def _results(operation: str, result: Any) -> list[Result]:
    if operation == "select":
        return list(selected(result))
    return [] if result is None else [Result(operation, result, by_token=operation != "pool")]


def for_a_model(dirty: DirtyStore) -> DirtyStore | CallByCall:
    return CallByCall(dirty) if dirty.traits.is_narrow(dirty.topology) else dirty
