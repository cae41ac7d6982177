"""Any backend as an engine: it answers the protocol's requests."""

import json
import traceback
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import IO, TYPE_CHECKING, Any

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.backends.protocol import VERSION
from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_conformance.backends.protocol.fields import MOST, Field
from multikv_conformance.backends.protocol.index import index_json
from multikv_conformance.backends.protocol.messages import (
    in_full,
    location_json,
    read_table,
    step_json,
)
from multikv_conformance.backends.protocol.requests import Opened, read_chunk, read_chunks, record
from multikv_contract import (
    Allocator,
    BadInput,
    FlatIndex,
    GroupId,
    Index,
    Level,
    MultikvError,
    Options,
    Plan,
    Step,
    Topology,
    Unsupported,
    require,
)
from multikv_contract.errors import suggestion
from multikv_contract.json_text import parse_json

if TYPE_CHECKING:
    from multikv_conformance.backends.protocol.served_store import ServedStore

Result = dict[str, Any] | None
_OPS: dict[Level, str] = {
    "plan": "plan",
    "index": "index find payload_at resolve first_name attach num_group_block_tables"
    " block_table_for_group",
    "allocate": "allocator admit step rollback fork preempt resume free holdings next_pass",
    "store": "store begin write pool select attend taps delta",
    "forward": "model begin forward",
}


def serve(candidate: Candidate, requests: Iterable[bytes], answers: IO[bytes]) -> None:
    """Answers every line, a malformed one with the error `bad_input`."""
    server = Server(candidate)
    for line in requests:
        answers.write(server.answer(line).encode() + b"\n")
        answers.flush()


class Server:
    """Each op is the method of that name, here or in `ServedStore`."""

    def __init__(self, candidate: Candidate) -> None:
        self._candidate, self._backend = candidate, candidate.backend
        self._ops = {"hello", *(op for level in candidate.levels for op in _OPS[level].split())}
        self._index: Opened[Index] = Opened("index")
        self._allocator: Opened[Allocator] = Opened("allocator")
        self._groups: list[GroupId] = []
        self._last_step: Step | None = None

    def answer(self, line: bytes) -> str:
        number = None
        try:
            request = Field(parse_json(line.decode(errors="replace")), "request")
            number = request["id"].count(-MOST)
            result = self._method(request["op"].text())(request)
            return json.dumps({"id": number, "result": result or {}}, default=_plain)
        except ProtocolError as error:
            code, message = BadInput.code, error.difference
        except MultikvError as error:
            code, message = getattr(error, "code", "internal"), str(error)
        except Exception as error:
            traceback.print_exc()
            code, message = "internal", f"{type(error).__name__}: {error}"
        return json.dumps({"id": number, "error": {"code": code, "message": message}})

    def hello(self, request: Field) -> Result:
        if request["protocol"].count() != VERSION:
            raise Unsupported(f"this release speaks protocol {VERSION}")
        candidate = self._candidate
        return {
            "name": self._backend.name,
            "levels": candidate.levels,
            "policies": candidate.policies,
            "layouts": candidate.layouts,
            "features": ["accessors", "borrows"],
        } | ({"block_ids": "own"} if candidate.own_block_ids else {})

    def plan(self, request: Field) -> Result:
        topology, options = (
            record(request, "topology", Topology),
            record(request, "options", Options),
        )
        self._candidate.require(options)
        return dict(in_full(self._backend.plan(topology, options)))

    def index(self, request: Field) -> Result:
        topology, plan = record(request, "topology", Topology), record(request, "plan", Plan)
        return index_json(self._index.replace(lambda: self._backend.index(topology, plan)))

    def find(self, request: Field) -> Result:
        return {"flat": require(self._index().find(request["name"].text()), FlatIndex).value}

    def payload_at(self, request: Field) -> Result:
        return location_json(self._index().payload_at(FlatIndex(request["flat"].count(-MOST))))

    def resolve(self, request: Field) -> Result:
        return location_json(self._index().resolve(request["name"].text()))

    def first_name(self, request: Field) -> Result:
        return {"name": self._index().first_name}

    def attach(self, request: Field) -> None:
        tables = [read_table(table) for table in request["tables"].items()]
        self._index().attach(Step([], [], tables, [], []))

    def num_group_block_tables(self, request: Field) -> Result:
        return {"count": self._index().num_group_block_tables}

    def block_table_for_group(self, request: Field) -> Result:
        table = self._index().block_table_for_group(GroupId(request["group"].count(-MOST)))
        return None if table is None else {"table": table}

    def allocator(self, request: Field) -> Result:
        plan, options = record(request, "plan", Plan), record(request, "options", Options)
        allocator = self._allocator.replace(lambda: self._backend.allocator(plan, options))
        self._groups = [GroupId(number) for number in range(len(plan.groups))]
        return {"scheduled": True} if hasattr(allocator, "next_pass") else None

    def next_pass(self, request: Field) -> Result:
        allocator = self._allocator()
        if not hasattr(allocator, "next_pass"):
            raise Unsupported("this allocator is not scheduled")
        return {"tokens": allocator.next_pass(read_chunk(request["chunk"]))}

    def admit(self, request: Field) -> Result:
        prompt = tuple(request["prompt"].counts())
        return {"hit": self._allocator().admit(request["request"].text(), prompt)}

    def step(self, request: Field) -> Result:
        self._last_step = self._allocator().step(read_chunks(request))
        return step_json(self._last_step)

    def rollback(self, request: Field) -> None:
        self._allocator().rollback(request["request"].text(), request["tokens"].count())

    def fork(self, request: Field) -> None:
        self._allocator().fork(request["request"].text(), request["child"].text())

    def preempt(self, request: Field) -> None:
        self._allocator().preempt(request["request"].text())

    def resume(self, request: Field) -> Result:
        return {"hit": self._allocator().resume(request["request"].text())}

    def free(self, request: Field) -> None:
        self._allocator().free(request["request"].text())

    def holdings(self, request: Field) -> Result:
        allocator = self._allocator()
        return {
            "free": [allocator.num_free_blocks(group) for group in self._groups],
            "tables": {
                name: [allocator.block_table(name, group) for group in self._groups]
                for name in request["requests"].texts()
            },
        }

    def _method(self, op: str) -> Callable[[Field], Result]:
        if op not in self._ops:
            raise Unsupported(f"this engine has no op {op!r}{suggestion(op, self._ops)}")
        method: Callable[[Field], Result] = getattr(self, op, self._ask_store)
        return method

    def _ask_store(self, request: Field) -> None:
        self._store.answer(request)

    @cached_property
    def _store(self) -> "ServedStore":
        from multikv_conformance.backends.protocol.served_store import ServedStore

        return ServedStore(self._backend, lambda: self._last_step)


def _plain(value: Any) -> object:
    """numpy's and torch's numbers and arrays."""
    return value.tolist()
