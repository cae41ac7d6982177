"""The pool that a server has open, with its backend's store and the reference's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from multikv_conformance.backends.protocol.fields import Field
from multikv_conformance.measures import pools_of
from multikv_conformance.memory import MOST_FILLED, shared_pool
from multikv_contract import Backend, BadInput, Plan, Step, Store, Topology, Unsupported
from multikv_models.products import asked_products
from multikv_reference import ReferenceBackend


class ServedPool:
    """`store` is the backend's, and may lack any method."""

    def __init__(self, backend: Backend, topology: Topology, plan: Plan, path: Field) -> None:
        self._shared, device = _mapped_pool(path), backend.device
        if device != "cpu" and len(self._shared) > MOST_FILLED:
            raise Unsupported(f"the pool is too large to copy to {device} for each request")
        _check_room(plan, len(self._shared))
        self._topology, self.plan, self.memory = topology, plan, self._shared.to(device)
        self.names = backend.index(topology, plan)
        named = {cache.name: cache for cache in topology.caches}
        self.caches = {entry.slot: named[entry.name] for entry in self.names.entries}
        self.store: Any = backend.store(topology, plan, self.names, self.memory)

    @cached_property
    def reference(self) -> Store:
        return ReferenceBackend().store(self._topology, self.plan, self.names, self.memory)

    def begin(self, step: Step) -> None:
        (self.store if hasattr(self.store, "begin") else self.reference).begin(step)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Keeps the file and its copy on another device equal."""
        if self.memory is not self._shared:
            self.memory.copy_(self._shared)
        yield
        if self.memory is not self._shared:
            self._shared.copy_(self.memory)


class WithReference:
    """A model's store for a step that has begun. The reference serves what the pool's does not."""

    def __init__(self, pool: ServedPool, step: Step) -> None:
        self._pool, self._step, self.took_part = pool, step, False

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        if operation == "convolve" and not hasattr(self._pool.store, operation):
            raise AttributeError(operation)
        return partial(self._call, operation)

    def _call(self, operation: str, *arguments: Any, **named: Any) -> Any:
        pool = self._pool
        if hasattr(pool.store, operation):
            with suppress(Unsupported), asked_products():
                result = getattr(pool.store, operation)(*arguments, **named)
                self.took_part = True
                return result
        with pool.memory.device:
            pool.reference.begin(replace(self._step, copies=()))
            return getattr(pool.reference, operation)(*arguments, **named)


def _check_room(plan: Plan, size: int) -> None:
    for pool in pools_of(plan):
        for name in (name for number in pool.groups for name in plan.groups[number].caches):
            page = plan.pages[name]
            if (end := page.offset + (pool.num_blocks - 1) * page.stride + page.bytes) > size:
                raise BadInput(
                    f"has {size} bytes, and the last page of {name} ends at {end}", "memory"
                )


def _mapped_pool(path: Field) -> Tensor:
    try:
        return shared_pool(Path(path.text()))
    except (OSError, ValueError):
        raise path.wrong("the path of a file that can be mapped, and is not empty") from None
