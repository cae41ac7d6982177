"""The server's side of the store and forward levels."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from multikv_conformance.backends.protocol.fields import Field
from multikv_conformance.backends.protocol.messages import read_step, step_json
from multikv_conformance.backends.protocol.requests import Opened, read_chunks, read_planned
from multikv_conformance.backends.protocol.served_pool import ServedPool, WithReference
from multikv_conformance.backends.protocol.steps import check_step
from multikv_conformance.backends.protocol.tensors import FLOATS, Lengths, TensorFile, tensors_bytes
from multikv_contract import (
    Backend,
    BadInput,
    KvCache,
    PagedCache,
    PagedSlot,
    Pooled,
    Pooling,
    Reading,
    RecurrentSlot,
    Selection,
    StateCache,
    StateTensor,
    Step,
    Store,
    UnknownCache,
    Unsupported,
)
from multikv_contract.limits import MAX_EVENT_TOKENS, MAX_TABLE_CELLS
from multikv_models.miniatures import MINIATURES
from multikv_models.products import exact_products
from multikv_reference.sizes import head_width, heads
from multikv_reference.tables import first_seen

if TYPE_CHECKING:
    from multikv_models.forward.model import MiniatureModel


class ServedStore:
    """Each op is the method of that name. `last_step` gives the served allocator's.

    A backend gets only what the contract allows, so that bad input is `bad_input` for all of them.
    """

    def __init__(self, backend: Backend, last_step: Callable[[], Step | None]) -> None:
        self._backend, self._last_step = backend, last_step
        self._pool: Opened[ServedPool] = Opened("store")
        self._model: Opened[MiniatureModel] = Opened("model")
        self._step: Opened[Step] = Opened("begin")

    def answer(self, request: Field) -> dict[str, Any] | None:
        op = request["op"].text()
        if op in ("store", "model"):
            getattr(self, op)(request)
            return None if hasattr(self._pool().store, "convolve") else {"convolves": False}
        if op not in ("begin", "forward") and not hasattr(self._pool().store, op):
            raise Unsupported(f"the store has no {op}")
        with self._pool().on_device():
            getattr(self, op)(request)
        return None

    def store(self, request: Field) -> None:
        topology, plan = read_planned(request)
        self._step = Opened("begin")
        self._pool.replace(lambda: ServedPool(self._backend, topology, plan, request["memory"]))

    def begin(self, request: Field) -> None:
        """A step of the backend's own allocator reaches its store as it would in one process."""

        def begun() -> Step:
            own = self._last_step()
            is_own = own is not None and step_json(own) == request["step"].value
            step = own if own and is_own else read_step(request["step"])
            check_step(step, self._pool().plan)
            if padding := request["step"]["padding"]:
                step = replace(step, padding=padding.count(most=MAX_EVENT_TOKENS))
            self._pool().begin(step)
            return step

        self._step.replace(begun)

    def write(self, request: Field) -> None:
        slot, cache = self._paged(request["slot"])
        self._pool().store.write(slot, self._new_rows(self._input(request), cache))

    def pool(self, request: Field) -> None:
        given, (slot, cache) = self._input(request), self._paged(request["slot"])
        rows, overlap, bias = self._new_rows(given, cache), request["overlap"].value is True, None
        ratio = request["ratio"].count(1, MAX_TABLE_CELLS // rows.shape[1])
        if overlap or given.get("bias") is not None:
            bias = given.shaped("bias", (ratio, Lengths(1 + overlap, rows.shape[1] // 2)))
        pooling = Pooling(ratio, bias, overlap, request["again"].count())
        _output(request, result=self._pool().store.pool(slot, rows, pooling))

    def select(self, request: Field) -> None:
        given, tokens = self._input(request), self._tokens()
        keys: PagedSlot | Pooled
        if request["slot"]:
            keys, cache = self._paged(request["slot"])
            width = heads(cache) * head_width(cache)
        else:
            run = request["tokens_per_row"].count(1)
            count = sum(end // run for end in self._step().ends)
            keys = Pooled(given.shaped("keys", (count, Lengths())), run)
            width = keys.rows.shape[1]
        queries = given.shaped("queries", (tokens, Lengths(), Lengths(most=width)))
        weights = given.shaped("weights", queries.shape[:2])
        k = request["k"].count(1, MAX_TABLE_CELLS // tokens)
        selection = self._pool().store.select(keys, queries, weights, k)
        _output(request, rows=selection.rows, counts=selection.counts)

    def attend(self, request: Field) -> None:
        given, readings = self._input(request), []
        if not request["slots"].items():
            raise request["slots"].wrong("a slot or more")
        for number, field in enumerate(request["slots"].items()):
            slot, cache = self._paged(field)
            key_dim = cache.key_dim if isinstance(cache, KvCache) else cache.dim
            shape = self._tokens(), Lengths(heads(cache)), key_dim
            queries = given.shaped("queries", shape, FLOATS)
            if request["value_dim"] and not isinstance(cache, KvCache):
                request["value_dim"].count(1, cache.dim)
            readings.append(Reading(slot, self._selection(given, number, cache)))
        scale, value_dim = request["scale"].value, request["value_dim"].count_or_none()
        if not isinstance(scale, (int, float)):
            raise request["scale"].wrong("a number")
        sinks = None if given.get("sinks") is None else given.shaped("sinks", queries.shape[1:2])
        store = self._pool().store
        _output(request, result=store.attend(queries, readings, scale, sinks, value_dim))

    def taps(self, request: Field) -> None:
        slot, tensor, channels, _ = self._history(request)
        wanted = self._tokens(), channels
        values = self._input(request).shaped("values", wanted, (torch.float32, torch.int64))
        _output(request, result=self._pool().store.taps(slot, tensor, values))

    def convolve(self, request: Field) -> None:
        given, (slot, tensor, channels, kept) = self._input(request), self._history(request)
        if "float" not in kept.dtype:
            raise request["tensor"].wrong("a tensor of floats")
        values = given.shaped("values", (self._tokens(), channels))
        weight = given.shaped("weight", (channels, kept.shape[-1] + 1))
        bias = None if given.get("bias") is None else given.shaped("bias", (channels,))
        silu = request["silu"].value is True
        _output(
            request, result=self._pool().store.convolve(slot, tensor, values, weight, bias, silu)
        )

    def delta(self, request: Field) -> None:
        given, (slot, tensor, kept) = self._input(request), self._state(request)
        if len(shape := kept.shape) != 3:
            raise request["tensor"].wrong("a tensor of [heads, key_dim, value_dim]")
        by_head, (_, key_dim, value_dim) = (self._tokens(), shape[0]), shape
        decays = 1 if given["log_decay"].shape[-1:] == (1,) else key_dim
        widths = {"queries": key_dim, "keys": key_dim, "values": value_dim, "log_decay": decays}
        tensors = [given.shaped(name, (*by_head, width)) for name, width in widths.items()]
        tensors.append(given.shaped("beta", by_head))
        _output(request, result=self._pool().store.delta(slot, tensor, *tensors))

    def model(self, request: Field) -> None:
        name, folder = request["miniature"].one_of(list(MINIATURES)), request["folder"].text()
        self._model.replace(lambda: _exported_model(name, Path(folder), self._backend.device))
        self.store(request)

    def forward(self, request: Field) -> None:
        pool, chunks, step = self._pool(), read_chunks(request), self._step()
        lengths = [end - start for start, end in zip(step.starts, step.ends, strict=True)]
        if (sent := [len(chunk.tokens) for chunk in chunks]) != lengths:
            raise BadInput(f"expected the step's lengths, {lengths}, got {sent}", "chunks")
        if step.padding:
            raise BadInput(f"expected none before a forward, got {step.padding}", "step.padding")
        store = WithReference(pool, step)
        with torch.no_grad(), exact_products():
            *layers, logits = self._model().outputs(chunks, step, pool.names, cast(Store, store))
        if not store.took_part:
            raise Unsupported("the reference served every call")
        _output(request, logits=logits, **{f"layers.{n}": layer for n, layer in enumerate(layers)})

    def _input(self, request: Field) -> TensorFile:
        return TensorFile(Path(request["input"].text()), "input", self._backend.device)

    def _tokens(self) -> int:
        """With the padding."""
        return len(self._positions()) + self._step().padding

    def _positions(self) -> list[int]:
        """Of each of the step's tokens in its request."""
        spans = zip(self._step().starts, self._step().ends, strict=True)
        return [position for start, end in spans for position in range(start, end)]

    def _paged(self, field: Field) -> tuple[PagedSlot, PagedCache]:
        slot = PagedSlot(field.count())
        cache = self._pool().caches.get(slot)
        if cache is None or isinstance(cache, StateCache):
            raise UnknownCache(f"{field.path}: no paged cache has the slot {slot.value}")
        return slot, cache

    def _state(self, request: Field) -> tuple[RecurrentSlot, int, StateTensor]:
        """The slot, and its tensor by number and in full."""
        slot = RecurrentSlot(request["slot"].count())
        cache = self._pool().caches.get(slot)
        if not isinstance(cache, StateCache):
            raise UnknownCache(f"slot: no state has the slot {slot.value}")
        tensor = request["tensor"].count(most=len(cache.tensors) - 1)
        return slot, tensor, cache.tensors[tensor]

    def _history(self, request: Field) -> tuple[RecurrentSlot, int, int, StateTensor]:
        """The same, with the channels before the tensor."""
        slot, tensor, kept = self._state(request)
        if not kept.shape:
            raise request["tensor"].wrong("a tensor of [channels..., history]")
        return slot, tensor, prod(kept.shape[:-1]), kept

    def _new_rows(self, given: TensorFile, cache: PagedCache) -> Tensor:
        count = sum((position + 1) % cache.tokens_per_row == 0 for position in self._positions())
        count += self._step().padding
        dtypes = torch.float32, getattr(torch, cache.dtype)
        return given.shaped("rows", (count, heads(cache) * head_width(cache)), dtypes)

    def _selection(self, given: TensorFile, number: int, cache: PagedCache) -> Selection | None:
        names, positions = (f"rows.{number}", f"counts.{number}"), self._positions()
        if all(given.get(name) is None for name in names):
            return None
        rows = given.result(names[0], torch.int32, self._tokens(), None)
        counts = given.result(names[1], torch.int32, self._tokens())
        if counts[len(positions) :].any():
            raise BadInput("expected 0 for the step's padding", names[1])
        for token, (position, count) in enumerate(zip(positions, counts.tolist(), strict=False)):
            if not 0 <= count <= rows.shape[1]:
                raise BadInput(
                    f"expected 0 to {rows.shape[1]}, got {count}", f"{names[1]}[{token}]"
                )
            first = first_seen(cache.keep, cache.span, position) // cache.tokens_per_row
            end = (position + 1) // cache.tokens_per_row
            for row in rows[token, :count].tolist():
                if not first <= row < end:
                    cause = f"expected visible rows, from {first} and below {end}, got {row}"
                    raise BadInput(cause, f"{names[0]}[{token}]")
        return Selection(rows, counts)


def _output(request: Field, /, **tensors: Tensor) -> None:
    try:
        Path(request["output"].text()).write_bytes(tensors_bytes(tensors))
    except (OSError, ValueError):
        raise request["output"].wrong("a path that can be written") from None


@cache
def _exported_model(name: str, folder: Path, device: str) -> "MiniatureModel":
    from multikv_models.forward.model import MiniatureModel

    model, weights = (
        MiniatureModel(MINIATURES[name]),
        TensorFile(folder / "model.safetensors", name),
    )
    model.load_state_dict({key: weights[key] for key in model.state_dict()})
    return model.to(device)
