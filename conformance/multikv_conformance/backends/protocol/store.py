"""An engine's store. Its pool is a file that both processes map."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from multikv_conformance.backends.protocol.connection import Connection
from multikv_conformance.backends.protocol.messages import step_json
from multikv_conformance.backends.protocol.tensors import FLOATS, TensorFile, tensors_bytes
from multikv_contract import (
    Index,
    PagedSlot,
    Pooled,
    Pooling,
    Reading,
    RecurrentSlot,
    Selection,
    Step,
    require,
)


class EngineStore:
    """The store that the engine opened last. `index` only names the caches in failures."""

    def __init__(self, connection: Connection, index: Index) -> None:
        self._connection = connection
        self._names = {entry.slot: entry.name for entry in index.entries}

    def begin(self, step: Step) -> None:
        self._connection.ask("begin", {"step": step_json(step)}, slow=True)

    def write(self, slot: PagedSlot, rows: Tensor) -> None:
        fields = {"slot": require(slot, PagedSlot).value} | self._inputs({"rows": rows})
        self._connection.ask("write", fields, slow=True)

    def pool(self, slot: PagedSlot, rows: Tensor, pooling: Pooling) -> Tensor:
        fields = {
            "slot": require(slot, PagedSlot).value,
            "ratio": pooling.ratio,
            "overlap": pooling.overlap,
            "again": pooling.again,
        }
        output = self._run("pool", slot, fields, rows=rows, bias=pooling.bias)
        return output.shaped("result", (None, None), FLOATS)

    def select(
        self, keys: PagedSlot | Pooled, queries: Tensor, weights: Tensor, k: int
    ) -> Selection:
        if isinstance(keys, Pooled):
            slot, rows, fields = None, keys.rows, {"tokens_per_row": keys.tokens_per_row}
        else:
            slot, rows, fields = keys, None, {"slot": require(keys, PagedSlot).value}
        tensors = {"keys": rows, "queries": queries, "weights": weights}
        output = self._run("select", slot, fields | {"k": k}, **tensors)
        return Selection(
            output.result("rows", torch.int32, len(queries), k),
            output.result("counts", torch.int32, len(queries)),
        )

    def attend(
        self,
        queries: Tensor,
        readings: Sequence[Reading],
        scale: float,
        sinks: Tensor | None = None,
        value_dim: int | None = None,
    ) -> Tensor:
        slots = [require(reading.slot, PagedSlot).value for reading in readings]
        fields: dict[str, object] = {"slots": slots, "scale": scale}
        if value_dim is not None:
            fields["value_dim"] = value_dim
        tensors = {"queries": queries, "sinks": sinks}
        for number, reading in enumerate(readings):
            if reading.selection is not None:
                tensors[f"rows.{number}"] = reading.selection.rows
                tensors[f"counts.{number}"] = reading.selection.counts
        output = self._run("attend", readings[0].slot if readings else None, fields, **tensors)
        return output.shaped("result", (*queries.shape[:2], value_dim), FLOATS)

    def taps(self, slot: RecurrentSlot, tensor: int, values: Tensor) -> Tensor:
        fields = {"slot": require(slot, RecurrentSlot).value, "tensor": tensor}
        output = self._run("taps", slot, fields, values=values)
        dtypes = FLOATS if output["result"].is_floating_point() else (torch.int64,)
        return output.shaped("result", (*values.shape, None), dtypes)

    def delta(
        self,
        slot: RecurrentSlot,
        tensor: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decay: Tensor,
        beta: Tensor,
    ) -> Tensor:
        fields = {"slot": require(slot, RecurrentSlot).value, "tensor": tensor}
        tensors = {"queries": queries, "keys": keys, "values": values}
        output = self._run("delta", slot, fields, **tensors, log_decay=log_decay, beta=beta)
        return output.shaped("result", values.shape, FLOATS)

    def _inputs(self, tensors: Mapping[str, Tensor | None]) -> dict[str, object]:
        path = self._connection.folder / "input.safetensors"
        path.unlink(missing_ok=True)  # the engine may still have the last one mapped
        path.write_bytes(tensors_bytes(tensors))
        return {"input": str(path)}

    def _run(
        self,
        op: str,
        slot: PagedSlot | RecurrentSlot | None,
        fields: Mapping[str, object],
        **tensors: Tensor | None,
    ) -> TensorFile:
        subject = f"{op} of {self._names[slot]}" if slot in self._names else f"the answer to {op}"
        return ask_for_tensors(self._connection, op, {**fields, **self._inputs(tensors)}, subject)


class ConvolvingStore(EngineStore):
    """That of an engine with the feature `convolve`."""

    def convolve(
        self,
        slot: RecurrentSlot,
        tensor: int,
        values: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        silu: bool = False,
    ) -> Tensor:
        fields = {"slot": require(slot, RecurrentSlot).value, "tensor": tensor, "silu": silu}
        output = self._run("convolve", slot, fields, values=values, weight=weight, bias=bias)
        return output.shaped("result", values.shape, FLOATS)


def ask_for_tensors(
    connection: Connection, op: str, fields: dict[str, object], subject: str
) -> TensorFile:
    """The tensors that the engine writes to `output` in answer to a request."""
    path = connection.folder / "output.safetensors"
    path.unlink(missing_ok=True)
    connection.ask(op, fields | {"output": str(path)}, slow=True)
    return TensorFile(path, subject)
