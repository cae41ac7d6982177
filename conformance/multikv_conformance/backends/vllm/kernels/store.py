"""The store: it hands each call to one of vLLM's kernels that can serve it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from random import Random
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from multikv_conformance.backends.vllm import device
from multikv_conformance.backends.vllm.kernels import convolution, delta, latent, paged
from multikv_conformance.backends.vllm.kernels.batch import Batch
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.pages import Declined, Pages
from multikv_conformance.backends.vllm.kernels.sparse import SPARSE
from multikv_conformance.backends.vllm.settings import MissingSetting
from multikv_contract import (
    Container,
    Index,
    PagedSlot,
    Plan,
    RecurrentSlot,
    StateCache,
    Step,
    Topology,
    Unsupported,
)

# For each operation, the functions that may serve it. One takes a `Call` and then the operation's
# own arguments, and begins with `call.require`. One that is listed twice is tried first more often.
CANDIDATES: dict[str, list[Callable[..., Any]]] = {
    "write": [paged.write, *SPARSE["write"]],
    "pool": SPARSE["pool"],
    "select": SPARSE["select"],
    "attend": [paged.attend, latent.attend, *SPARSE["attend"]],
    "convolve": [convolution.convolve, *SPARSE["convolve"]],
    "delta": [delta.delta],
}


class KernelStore:
    """Has a method for each of `CANDIDATES`. `kernel` names what served the last call."""

    def __init__(
        self, topology: Topology, plan: Plan, index: Index, memory: Tensor, *, strict: bool
    ) -> None:
        caches = {cache.name: cache for cache in topology.caches}
        rows: list[Pages[Any]] = []
        states: list[Pages[Any]] = []
        for entry in sorted(index.entries, key=lambda entry: entry.slot.value):
            cache, group = caches[entry.name], plan.groups[entry.group.value]
            blocks = group.num_blocks or plan.num_blocks or 0
            place = entry.group.value, group, plan.pages[cache.name], blocks, memory
            kept: Any = cache
            (states if isinstance(cache, StateCache) else rows).append(Pages(kept, *place))
        self._paged, self._states = Container(PagedSlot, rows), Container(RecurrentSlot, states)
        self._index, self.kernel = index, ""
        self._call = partial(Call, strict=strict, seen=Counter())
        vars(self).update({name: partial(self._serve, name) for name in CANDIDATES})

    def begin(self, step: Step) -> None:
        """vLLM's own copies of blocks are its worker's, and are judged with it."""
        self._batch, self._calls, self.kernel = Batch(step), Counter[str](), ""
        for copy in step.copies:
            for pages in (*self._paged, *self._states):
                if pages.number == copy.group.value:
                    pages.block(copy.target).copy_(pages.block(copy.source))
        self._index.attach(step)

    def _serve(self, operation: str, *arguments: Any, **named: Any) -> Any:
        self._calls[operation] += 1
        seed = f"{self._batch.starts} {self._batch.ends} {operation} {self._calls[operation]}"
        refusals = {-1: f"vLLM has no Triton kernel for {operation}"}
        candidates = CANDIDATES[operation]
        for candidate in Random(f"{seed} order").sample(candidates, len(candidates)):
            call = self._call(self._batch, self._paged, self._states, seed)
            try:
                with self._undoing(operation, arguments), device.running():
                    return candidate(call, *arguments, **named)
            except Declined as refusal:
                refusals[call.met] = max(refusals.get(call.met, ""), str(refusal))
            finally:
                self.kernel = ", ".join(call.names)
        raise Unsupported(refusals[max(refusals)])

    @contextmanager
    def _undoing(self, operation: str, arguments: tuple[Any, ...]) -> Iterator[None]:
        """A state changes in place, so a call that is given up must put it back."""
        views = []
        if operation in ("taps", "convolve", "delta"):
            pages = self._states[arguments[0]]
            views = [
                pages.block(slot) for run in self._batch.runs(pages) for slot in set(run.slots)
            ]
        before = [view.clone() for view in views]
        try:
            yield
        except (Unsupported, AttributeError) as error:
            refusal = _refusal(error)
            for view, kept in zip(views, before, strict=True):
                view.copy_(kept)
            raise refusal from None


def _refusal(error: Unsupported | AttributeError) -> Unsupported:
    """A field that one of the adapter's stand-ins lacks is no fault of vLLM's. Any other is."""
    if isinstance(error, Unsupported):
        return error
    if isinstance(error, MissingSetting):
        return Unsupported(error.cause)
    if isinstance(error.obj, SimpleNamespace):
        return Unsupported(f"this vLLM reads {error.name}, which the adapter's stand-in lacks")
    raise error
