"""What every store refuses: overlapping pages, a slot of the wrong kind, attention to a ring."""

from collections.abc import Callable
from functools import partial

import torch

from multikv_conformance.judges.overlap import first_overlap
from multikv_conformance.judges.tags import key_dim
from multikv_conformance.machine import blame_machine
from multikv_conformance.memory import new_pool
from multikv_conformance.verdict.finding import Inapplicable, mismatch
from multikv_contract import (
    Backend,
    Chunk,
    FlatIndex,
    MultikvError,
    Options,
    Plan,
    Pooling,
    Reading,
    StateCache,
    Store,
    Topology,
    Unsupported,
)
from multikv_contract.formats import to_json
from multikv_reference import ReferenceBackend
from multikv_reference.sizes import heads

_PAGED, _RECURRENT = ("write", "pool", "select", "attend"), ("taps", "delta")


def check_overlap_refused(backend: Backend, topology: Topology, plan: Plan, size: int) -> None:
    """A store opens on this plan if and only if it keeps invariant 4."""
    clash = first_overlap(plan)
    expected = "the error incompatible_pages" if clash else "an answer"
    got = _answer(partial(_open, backend, topology, plan, size))
    if got == "the error unsupported":
        raise Unsupported("the store does not open on these plans")
    if clash and got == "an answer" and _is_partial(_open(backend, topology, plan, size)):
        raise Inapplicable("the store has only some operations, and the reference opens beside it")
    if got != expected:
        rule = f"{clash[0]}: {clash[1]}." if clash else "No two pages overlap where they must not."
        pages = f"opening on the pages {to_json(plan)['pages']}"
        raise mismatch("store", "overlap", pages, expected, got, rule)


def check_slots_refused(backend: Backend, topology: Topology, options: Options, plan: Plan) -> None:
    """Each operation is given a slot of each kind that it does not take."""
    store = _open(backend, topology, plan, options.memory_bytes)
    reference = ReferenceBackend()
    index, allocator = reference.index(topology, plan), reference.allocator(plan, options)
    allocator.admit("a", (1,))
    if hasattr(store, "begin"):
        store.begin(allocator.step([Chunk("a", (1,))]))
    rule = "An operation takes one kind of slot, and only pool reads a ring."
    for cache in topology.caches:
        slot, is_state = index.resolve(cache.name).slot, isinstance(cache, StateCache)
        shape = (1, 1, 1) if isinstance(cache, StateCache) else (1, heads(cache), key_dim(cache))
        ones = torch.ones(shape, device=backend.device)
        wanted: list[tuple[str, object, str]]
        wanted = [(op, FlatIndex(slot.value), "wrong_index_type") for op in _PAGED + _RECURRENT]
        wanted += [(op, slot, "wrong_index_type") for op in (_PAGED if is_state else _RECURRENT)]
        if not isinstance(cache, StateCache) and cache.keep == "ring":
            wanted += [(op, slot, "unsupported") for op in ("select", "attend")]
        for operation, given, code in (each for each in wanted if hasattr(store, each[0])):
            got = _answer(partial(_call, store, operation, given, ones))
            is_left = got == "the error unsupported" and _is_partial(store)  # to the reference
            if got != f"the error {code}" and not is_left:
                field = f"{operation} of {given!r}"
                raise mismatch("store", cache.name, field, f"the error {code}", got, rule)


def _is_partial(store: Store) -> bool:
    return not all(hasattr(store, operation) for operation in ("begin", *_PAGED, *_RECURRENT))


def _call(store: Store, operation: str, slot: object, ones: torch.Tensor) -> None:
    flat = ones[..., 0]
    arguments = {
        "write": (slot, flat),
        "pool": (slot, flat, Pooling(1)),
        "select": (slot, ones, flat, 1),
        "attend": (ones, [Reading(slot)], 1.0),  # type: ignore[arg-type]
        "taps": (slot, 0, flat),
        "delta": (slot, 0, ones, ones, ones, ones, flat),
    }
    getattr(store, operation)(*arguments[operation])


def _open(backend: Backend, topology: Topology, plan: Plan, size: int) -> Store:
    memory = new_pool(size, 0, backend.device)
    return backend.store(topology, plan, backend.index(topology, plan), memory)


def _answer(action: Callable[[], object]) -> str:
    try:
        action()
    except MultikvError as error:
        return f"the error {error.code}"
    except Exception as error:
        blame_machine(words := f"{type(error).__name__}: {error}")
        return words
    return "an answer"
