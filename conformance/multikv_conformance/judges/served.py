"""A backend's store, completed by the reference on the same memory."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from multikv_conformance.judges.relay import OPERATIONS, Relay, slot_of, with_tensors
from multikv_conformance.traits import Traits
from multikv_conformance.verdict.finding import Finding, Mismatch
from multikv_conformance.verdict.serving import Service
from multikv_contract import Index, Step, Store, Unsupported
from multikv_models.products import asked_products
from multikv_reference.store import RowStore

_KERNEL_RULE = (
    "A kernel stays inside its arguments, no two of its programs touch a number that one writes,"
    " and no 32-bit offset overflows."
)


def own_operations(store: object) -> set[str]:
    """What a store inherits from the reference's is not its own, unless it changes that too."""
    found = {operation for operation in OPERATIONS if hasattr(store, operation)}
    if not isinstance(store, RowStore) or type(store) is RowStore:
        return found
    replaced = {
        name
        for name, member in vars(RowStore).items()
        if callable(member) and getattr(getattr(store, name), "__func__", None) is not member
    }
    return found & replaced or (found if replaced else set())


class ServedStore(Relay):
    """`calls` counts who served what. `reference` opens the store that serves the rest."""

    def __init__(
        self,
        own: Any,
        reference: Callable[[], Store],
        index: Index,
        memory: Tensor,
        traits: Traits,
    ) -> None:
        self._own, self._open, self._memory, self._traits = own, reference, memory, traits
        self._names = {entry.slot: entry.name for entry in index.entries}
        self.operations = own_operations(own)
        self._products = nullcontext if type(own) is RowStore else asked_products
        self.fuses = "convolve" in self.operations
        self.calls: Counter[Service] = Counter()
        self._last: dict[str, dict[str, Service]] = {}
        self._unbegun: Step | None = None

    def begin(self, step: Step) -> None:
        self._unbegun = step
        if hasattr(self._own, "begin"):
            with self._watched("begin", "block copies"):
                self._own.begin(step)
            self._unbegun = replace(step, copies=())
        else:
            self._begun_reference()

    def call(self, operation: str, *arguments: Any) -> Any:
        name = self._names.get(slot_of(operation, arguments), "pooled keys")  # type: ignore[call-overload]
        try:
            result, service = self._serve(operation, name, arguments)
        except Unsupported as refusal:
            result = self._by_reference(operation, arguments)
            service = Service(operation, False, str(refusal) or "no reason was given")
        self.calls[service] += 1
        also = [self._names[each.slot] for each in arguments[1]] if operation == "attend" else []
        for cache in (name, *also):
            self._last.setdefault(cache, {})[operation] = service
        return result

    def servers(self, subject: str) -> Iterator[str]:
        """For the caches that a failure names: who served each operation last, if any was named."""
        for name, services in self._last.items():
            is_telling = any(each.words for each in services.values())
            if is_telling and (name == subject or (name in subject and subject not in self._last)):
                words = "; ".join(f"{op} by {each.server}" for op, each in services.items())
                yield words if name == subject else f"{name}: {words}"

    def _serve(self, operation: str, name: str, arguments: tuple[Any, ...]) -> tuple[Any, Service]:
        if not hasattr(self._own, operation):
            return self._by_reference(operation, arguments), Service(operation, False)
        try:
            with self._watched(operation, name), self._products():
                result = getattr(self._own, operation)(*arguments)
        except Exception as error:
            if kernel := self._kernel:
                error.add_note(f"{operation} of {name} by {kernel}")
            raise
        if self._traits.precision != "float32":
            result = with_tensors(result, _widened)
        is_own = operation in self.operations
        return result, Service(operation, is_own, self._kernel * is_own)

    @property
    def _kernel(self) -> str:
        kernel = getattr(self._own, "kernel", "")
        return kernel if isinstance(kernel, str) else ""

    def _by_reference(self, operation: str, arguments: tuple[Any, ...]) -> Any:
        with self._on_device():
            return getattr(self._begun_reference(), operation)(*arguments)

    def _begun_reference(self) -> Store:
        if self._unbegun is not None:
            self._reference.begin(self._unbegun)
            self._unbegun = None
        return self._reference

    @cached_property
    def _reference(self) -> Store:
        return self._open()

    def _on_device(self) -> Any:
        return nullcontext() if self._memory.is_cpu else self._memory.device

    @contextmanager
    def _watched(self, operation: str, subject: str) -> Iterator[None]:
        if not self._traits.interpreted:
            yield
            return
        from multikv_optimized.kernels.gpu.checker import Checker, KernelFault

        try:
            with Checker().watching():
                yield
        except KernelFault as fault:
            first, *rest = str(fault).splitlines()
            lines = (*rest, *([f"{operation} by {self._kernel}"] if self._kernel else []))
            finding = Finding("store", subject, f"{operation}: {first}", _KERNEL_RULE, lines)
            raise Mismatch(finding) from None


def _widened(numbers: Tensor) -> Tensor:
    return numbers.float() if numbers.dtype in (torch.bfloat16, torch.float16) else numbers
