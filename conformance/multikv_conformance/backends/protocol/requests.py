"""What a server reads from requests, and what it keeps between them."""

from collections.abc import Callable
from itertools import chain
from typing import Generic, TypeVar

from multikv_conformance.backends.protocol.fields import Field
from multikv_contract import BadInput, Chunk, Plan, Topology, Unsupported
from multikv_contract.errors import suggestion
from multikv_contract.formats import from_json
from multikv_contract.limits import MAX_TOKENS

T = TypeVar("T")


def record(request: Field, key: str, kind: type[T]) -> T:
    """A topology, a plan or options."""
    request[key].names()
    try:
        return from_json(kind, request[key].value)
    except BadInput as error:
        raise error.inside(key) from None


def read_planned(request: Field, *, may_be_empty: bool = False) -> tuple[Topology, Plan]:
    """A topology, and a plan of its caches."""
    topology = record(request, "topology", Topology)
    plan = read_sent_plan(request, may_be_empty=may_be_empty)
    names = dict.fromkeys(cache.name for cache in topology.caches)
    for name in chain(plan.pages, *(group.caches for group in plan.groups)):
        if name not in names:
            raise BadInput(f"{name!r:.200} is no cache{suggestion(name, names)}", "plan")
    return topology, plan


def read_sent_plan(request: Field, *, may_be_empty: bool = False) -> Plan:
    """A plan whose fields agree with each other. That of a pipeline stage may have no cache."""
    plan = record(request, "plan", Plan)
    placed = [name for group in plan.groups for name in group.caches]
    if not (placed or (may_be_empty and plan.groups)) or sorted(placed) != sorted(plan.pages):
        raise BadInput("must hold each cache that has a page once, and no other", "plan.groups")
    for number, group in enumerate(plan.groups):
        if (group.span is not None) != (group.keep in ("window", "chunk")):
            raise BadInput("goes with a window or a chunk", f"plan.groups[{number}].span")
        if not (plan.num_blocks if group.num_blocks is None else group.num_blocks):
            raise BadInput("has no blocks to draw from", f"plan.groups[{number}]")
        if max(group.block_tokens, group.span or 0) > MAX_TOKENS:
            raise Unsupported(f"a block or span is longer than the limit of {MAX_TOKENS:,} tokens")
    return plan


def read_chunks(request: Field) -> tuple[Chunk, ...]:
    return request["chunks"].record(tuple[Chunk, ...])


class Opened(Generic[T]):
    """What the last request with the op `op` made. Calling it gives that."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._value: T | None = None

    def __call__(self) -> T:
        if self._value is None:
            raise BadInput(f"must follow a request with the op {self._op}", "op")
        return self._value

    def replace(self, make: Callable[[], T]) -> T:
        """The old value goes first, so that a failure leaves none and two pools never coexist."""
        self._value = None
        self._value = make()
        return self._value
