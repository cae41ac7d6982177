"""The server's side of the store and forward levels."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from multikv_conformance.backends.protocol.fields import Field
from multikv_conformance.backends.protocol.messages import read_step, step_json
from multikv_conformance.backends.protocol.requests import Opened, read_chunks, read_planned
from multikv_conformance.backends.protocol.tensors import TensorFile, tensors_bytes
from multikv_conformance.memory import MOST_FILLED, shared_pool
from multikv_contract import (
    Backend,
    Index,
    PagedSlot,
    Pooled,
    Pooling,
    Reading,
    RecurrentSlot,
    Selection,
    Step,
    Store,
    Unsupported,
)
from multikv_contract.limits import MAX_TABLE_CELLS
from multikv_models.miniatures import MINIATURES

if TYPE_CHECKING:
    from multikv_models.forward.model import MiniatureModel


class _Pool(NamedTuple):
    """`memory` is `shared` itself, or its copy on the store's device."""

    shared: Tensor
    memory: Tensor
    names: Index
    store: Store


class ServedStore:
    """Each op is the method of that name. `last_step` gives the served allocator's."""

    def __init__(self, backend: Backend, last_step: Callable[[], Step | None]) -> None:
        self._backend, self._last_step = backend, last_step
        self._pool: Opened[_Pool] = Opened("store")
        self._model: Opened[MiniatureModel] = Opened("model")
        self._step: Opened[Step] = Opened("begin")

    def answer(self, request: Field) -> None:
        op = request["op"].text()
        pool = None if op in ("store", "model") else self._pool()
        if pool is not None and pool.memory is not pool.shared:
            pool.memory.copy_(pool.shared)
        getattr(self, op)(request)
        if pool is not None and pool.memory is not pool.shared:
            pool.shared.copy_(pool.memory)

    def store(self, request: Field) -> None:
        topology, plan = read_planned(request)

        def open_pool() -> _Pool:
            shared, device = _mapped_pool(request["memory"]), self._backend.device
            if device != "cpu" and len(shared) > MOST_FILLED:
                raise Unsupported(f"the pool is too large to copy to {device} for each request")
            memory, index = shared.to(device), self._backend.index(topology, plan)
            return _Pool(shared, memory, index, self._backend.store(topology, plan, index, memory))

        self._pool.replace(open_pool)

    def begin(self, request: Field) -> None:
        """A step of the backend's own allocator reaches its store as it would in one process."""
        own = self._last_step()
        is_own = own is not None and step_json(own) == request["step"].value
        step = self._step.replace(lambda: own if own and is_own else read_step(request["step"]))
        self._pool().store.begin(step)

    def write(self, request: Field) -> None:
        self._pool().store.write(PagedSlot(request["slot"].count()), self._input(request)["rows"])

    def pool(self, request: Field) -> None:
        given, slot = self._input(request), PagedSlot(request["slot"].count())
        ratio, again = request["ratio"].count(1), request["again"].count()
        pooling = Pooling(ratio, given.get("bias"), request["overlap"].value is True, again)
        _output(request, result=self._pool().store.pool(slot, given["rows"], pooling))

    def select(self, request: Field) -> None:
        given = self._input(request)
        keys: PagedSlot | Pooled
        if request["slot"]:
            keys = PagedSlot(request["slot"].count())
        else:
            keys = Pooled(given["keys"], request["tokens_per_row"].count(1))
        k = request["k"].count(most=MAX_TABLE_CELLS // max(len(given["queries"]), 1))
        selection = self._pool().store.select(keys, given["queries"], given["weights"], k)
        _output(request, rows=selection.rows, counts=selection.counts)

    def attend(self, request: Field) -> None:
        given, readings = self._input(request), []
        for number, slot in enumerate(request["slots"].counts()):
            rows = given.get(f"rows.{number}")
            selection = None if rows is None else Selection(rows, given[f"counts.{number}"])
            readings.append(Reading(PagedSlot(slot), selection))
        scale, value_dim = request["scale"].value, request["value_dim"].count_or_none()
        if not isinstance(scale, (int, float)):
            raise request["scale"].wrong("a number")
        sinks, store = given.get("sinks"), self._pool().store
        _output(request, result=store.attend(given["queries"], readings, scale, sinks, value_dim))

    def taps(self, request: Field) -> None:
        slot, tensor = RecurrentSlot(request["slot"].count()), request["tensor"].count()
        values = self._input(request)["values"]
        _output(request, result=self._pool().store.taps(slot, tensor, values))

    def delta(self, request: Field) -> None:
        slot, tensor = RecurrentSlot(request["slot"].count()), request["tensor"].count()
        given = self._input(request)
        tensors = [given[name] for name in ("queries", "keys", "values", "log_decay", "beta")]
        _output(request, result=self._pool().store.delta(slot, tensor, *tensors))

    def model(self, request: Field) -> None:
        name, folder = request["miniature"].one_of(list(MINIATURES)), request["folder"].text()
        self._model.replace(lambda: _exported_model(name, Path(folder), self._backend.device))
        self.store(request)

    def forward(self, request: Field) -> None:
        *_, index, store = self._pool()
        with torch.no_grad():
            *layers, logits = self._model().outputs(
                read_chunks(request), self._step(), index, store
            )
        _output(request, logits=logits, **{f"layers.{n}": layer for n, layer in enumerate(layers)})

    def _input(self, request: Field) -> TensorFile:
        return TensorFile(Path(request["input"].text()), "input", self._backend.device)


def _output(request: Field, /, **tensors: Tensor) -> None:
    try:
        Path(request["output"].text()).write_bytes(tensors_bytes(tensors))
    except (OSError, ValueError):
        raise request["output"].wrong("a path that can be written") from None


def _mapped_pool(path: Field) -> Tensor:
    try:
        return shared_pool(Path(path.text()))
    except (OSError, ValueError):
        raise path.wrong("the path of a file that can be mapped, and is not empty") from None


@cache
def _exported_model(name: str, folder: Path, device: str) -> "MiniatureModel":
    from multikv_models.forward.model import MiniatureModel

    model, weights = (
        MiniatureModel(MINIATURES[name]),
        TensorFile(folder / "model.safetensors", name),
    )
    model.load_state_dict({key: weights[key] for key in model.state_dict()})
    return model.to(device)
