"""An engine that shows only logits: both ends of its requests."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from multikv_conformance.backends.protocol.connection import Connection
from multikv_conformance.backends.protocol.fields import Field
from multikv_conformance.backends.protocol.messages import in_full
from multikv_conformance.backends.protocol.requests import Opened, read_chunks, record
from multikv_contract import Chunk, PoolFull, RollbackTooFar
from multikv_contract.sequences import Room, Sequences, Setup

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

OPS = tuple(
    f"sequences{op}"
    for op in ("", ".step", ".rollback", ".fork", ".save", ".restore", ".reload", ".free")
)


class EngineSequences:
    def __init__(self, connection: Connection, folder: Path, setup: Setup) -> None:
        self._connection = connection
        fields = {"folder": str(folder), "setup": in_full(setup)}
        self.room = connection.ask("sequences", fields, slow=True).record(Room)

    def step(self, chunks: Sequence[Chunk]) -> "list[NDArray[np.float32]]":
        import torch

        from multikv_conformance.backends.protocol.tensors import TensorFile

        path = self._connection.folder / "output.safetensors"
        path.unlink(missing_ok=True)
        fields = {"chunks": in_full(chunks), "output": str(path)}
        self._connection.ask("sequences.step", fields, [PoolFull])
        output = TensorFile(path, "the answer to sequences.step")
        return [output.result(c.request, torch.float32, None, None).numpy() for c in chunks]

    def rollback(self, request: str, length: int) -> int:
        fields = {"request": request, "length": length}
        return self._connection.ask("sequences.rollback", fields, [RollbackTooFar])[
            "length"
        ].count()

    def fork(self, request: str, child: str) -> None:
        self._connection.ask("sequences.fork", {"request": request, "child": child}, [PoolFull])

    def save(self, request: str, name: str) -> None:
        self._connection.ask("sequences.save", {"request": request, "name": name})

    def restore(self, request: str, name: str) -> None:
        self._connection.ask("sequences.restore", {"request": request, "name": name}, [PoolFull])

    def reload(self) -> None:
        self._connection.ask("sequences.reload")

    def free(self, request: str) -> None:
        self._connection.ask("sequences.free", {"request": request})


class ServedSequences:
    def __init__(self, start: Callable[[Path, Setup], Sequences]) -> None:
        self._start = start
        self._engine: Opened[Sequences] = Opened("sequences")

    def answer(self, request: Field) -> dict[str, Any] | None:
        op = request["op"].text().partition(".")[2]
        if not op:
            given = Path(request["folder"].text()), record(request, "setup", Setup)
            return dict(in_full(self._engine.replace(lambda: self._start(*given)).room))
        engine = self._engine()
        if op == "step":
            _write_logits(engine, read_chunks(request), Path(request["output"].text()))
        elif op == "rollback":
            return {"length": engine.rollback(request["request"].text(), request["length"].count())}
        else:
            keys = {"fork": ["request", "child"], "free": ["request"], "reload": []}
            getattr(engine, op)(*(request[key].text() for key in keys.get(op, ["request", "name"])))
        return None


def _write_logits(engine: Sequences, chunks: Sequence[Chunk], path: Path) -> None:
    import numpy as np
    from safetensors.numpy import save

    pairs = zip(chunks, engine.step(chunks), strict=True)
    path.write_bytes(save({c.request: np.ascontiguousarray(rows, np.float32) for c, rows in pairs}))
