"""Any backend as an engine: it answers the protocol's requests."""

import json
import sys
import traceback
from collections.abc import Callable
from functools import cached_property, partial
from typing import IO, TYPE_CHECKING, Any

from multikv_conformance.backends.candidate import REFERENCE, WORDS, Candidate
from multikv_conformance.backends.protocol import VERSION, sequences
from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_conformance.backends.protocol.fields import Field
from multikv_conformance.backends.protocol.index import index_json
from multikv_conformance.backends.protocol.messages import (
    in_full,
    location_json,
    read_tables,
    step_json,
)
from multikv_conformance.backends.protocol.requests import (
    Opened,
    read_chunks,
    read_planned,
    read_sent_plan,
    record,
)
from multikv_conformance.bounds import check_integers, require_few_blocks
from multikv_conformance.machine import naming_missing_packages
from multikv_contract import (
    Allocator,
    BadInput,
    Batch,
    Chunk,
    FlatIndex,
    GroupId,
    Index,
    Level,
    MultikvError,
    Options,
    Plan,
    Serving,
    Step,
    Submit,
    Tick,
    Topology,
    Unsupported,
    require,
    trace,
)
from multikv_contract.errors import suggestion
from multikv_contract.formats import to_json
from multikv_contract.json_text import parse_json
from multikv_contract.limits import MAX_INTEGER, MAX_TEXT_BYTES

if TYPE_CHECKING:
    from multikv_conformance.backends.protocol.served_store import ServedStore

Result = dict[str, Any] | None
_OPS: dict[Level, str] = {
    "plan": "plan",
    "index": "index find payload_at resolve first_name attach num_group_block_tables"
    " block_table_for_group",
    "allocate": "allocator admit step rollback fork preempt resume free holdings next_pass",
    "store": "store begin write pool select attend taps convolve delta",
    "forward": "model begin forward",
}


def serve(candidate: Candidate, requests: IO[bytes], answers: IO[bytes]) -> None:
    """Answers every line that is not blank, a malformed one with the error `bad_input`.

    A line over the limit may never end, so it raises `BadInput`.
    """
    server = Server(candidate)
    while line := requests.readline(MAX_TEXT_BYTES + 1):
        if len(line) > MAX_TEXT_BYTES:
            cause = f"has a line longer than the limit of {MAX_TEXT_BYTES >> 20} MiB"
            raise BadInput(cause, file="stdin")
        if line.strip():
            answers.write(server.answer(line).encode() + b"\n")
            answers.flush()


class Server:
    """Each op is the method of that name, here or in `ServedStore`."""

    def __init__(self, candidate: Candidate) -> None:
        self._candidate, self._backend = candidate, candidate.backend
        self._ops = {"hello", *(op for level in candidate.levels for op in _OPS[level].split())}
        if self._backend.schedules:
            self._ops ^= {*_OPS["allocate"].split(), "scheduler", "submit", "abort", "tick"}
        if self._backend.shows_only_logits:
            self._ops = self._ops - {"model", "forward"} | {*sequences.OPS}
        self._sequences = sequences.ServedSequences(self._backend.sequences)
        self._scheduler: Opened[trace.Scheduler] = Opened("scheduler")
        self._index: Opened[Index] = Opened("index")
        self._allocator: Opened[Allocator] = Opened("allocator")
        self._plan: Opened[Plan] = Opened("allocator")
        self._last_step: Step | None = None

    def answer(self, line: bytes) -> str:
        number = None
        try:
            request = Field(parse_json(_text(line)), "request")
            number = request["id"].count(-MAX_INTEGER)
            with naming_missing_packages():
                result = self._method(request["op"].text())(request)
            return json.dumps({"id": number, "result": result or {}}, default=_plain)
        except ProtocolError as error:
            code, message = BadInput.code, error.difference
        except MultikvError as error:
            code, message = getattr(error, "code", "internal"), str(error)
        except Exception as error:
            code, message = "internal", f"{type(error).__name__}: {error}"
            frame = traceback.extract_tb(error.__traceback__)[-1]
            print(f"{message}, in {frame.name}, {frame.filename}:{frame.lineno}", file=sys.stderr)
        return json.dumps({"id": number, "error": {"code": code, "message": message}})

    def hello(self, request: Field) -> Result:
        if request["protocol"].count() != VERSION:
            raise Unsupported(f"this release speaks protocol {VERSION}")
        candidate = self._candidate
        hello: dict[str, Any] = {
            "name": self._backend.name,
            "levels": candidate.levels,
            "policies": candidate.policies,
            "layouts": candidate.layouts,
            "features": ["accessors", "borrows", *["scheduler"] * self._backend.schedules],
        }
        # The reference keeps its first hello, which stored conversations have.
        if "store" in candidate.levels and self._backend.part is not REFERENCE:
            traits = self._backend.traits
            known = [word for word in WORDS["features"] if word in traits.features]
            hello["features"] += ["convolve", *known]
            hello |= {"precision": traits.precision, "page_layouts": traits.page_layouts}
            if traits.precision != "float32":  # its logits would be held to float32's tolerance
                hello["levels"] = [level for level in candidate.levels if level != "forward"]
        hello |= in_full(self._backend.offer) if self._backend.schedules else {}
        if self._backend.shows_only_logits:
            hello["features"].append("sequences")
            hello["settings"] = candidate.settings
        if candidate.parallelism and self._backend.part is not REFERENCE:
            hello["parallelism"] = candidate.parallelism
        hello |= {"limits": candidate.limits} if candidate.limits else {}
        return hello | ({"block_ids": "own"} if candidate.own_block_ids else {})

    def plan(self, request: Field) -> Result:
        topology = record(request, "topology", Topology)
        options = record(request, "options", Options)
        self._candidate.require(topology, options)
        plan = self._backend.plan(topology, options)
        check_integers(plan)
        return dict(in_full(plan))

    def index(self, request: Field) -> Result:
        topology, plan = read_planned(request, may_be_empty=True)
        return index_json(self._index.replace(lambda: self._backend.index(topology, plan)))

    def find(self, request: Field) -> Result:
        return {"flat": require(self._index().find(request["name"].text()), FlatIndex).value}

    def payload_at(self, request: Field) -> Result:
        return location_json(
            self._index().payload_at(FlatIndex(request["flat"].count(-MAX_INTEGER)))
        )

    def resolve(self, request: Field) -> Result:
        return location_json(self._index().resolve(request["name"].text()))

    def first_name(self, request: Field) -> Result:
        return {"name": self._index().first_name}

    def attach(self, request: Field) -> None:
        self._index().attach(Step([], [], read_tables(request["tables"]), [], []))

    def num_group_block_tables(self, request: Field) -> Result:
        return {"count": self._index().num_group_block_tables}

    def block_table_for_group(self, request: Field) -> Result:
        table = self._index().block_table_for_group(GroupId(request["group"].count(-MAX_INTEGER)))
        return None if table is None else {"table": table}

    def allocator(self, request: Field) -> Result:
        plan, options = read_sent_plan(request), record(request, "options", Options)
        allocator = self._allocator.replace(lambda: self._backend.allocator(plan, options))
        self._plan.replace(lambda: plan)
        return {"scheduled": True} if hasattr(allocator, "next_pass") else None

    def next_pass(self, request: Field) -> Result:
        allocator = self._allocator()
        if not hasattr(allocator, "next_pass"):
            raise Unsupported("this allocator is not scheduled")
        return {"tokens": allocator.next_pass(request["chunk"].record(Chunk))}

    def admit(self, request: Field) -> Result:
        prompt = tuple(request["prompt"].counts())
        return {"hit": self._allocator().admit(request["request"].text(), prompt)}

    def step(self, request: Field) -> Result:
        chunks = read_chunks(request)
        require_few_blocks(self._plan(), [Batch(chunks)])
        self._last_step = self._allocator().step(chunks)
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
        allocator, groups = self._allocator(), list(map(GroupId, range(len(self._plan().groups))))
        return {
            "free": [allocator.num_free_blocks(group) for group in groups],
            "tables": {
                name: [allocator.block_table(name, group) for group in groups]
                for name in dict.fromkeys(request["requests"].texts())
            },
        }

    def scheduler(self, request: Field) -> Result:
        (topology, plan), options = read_planned(request), record(request, "options", Options)
        serving = request["serving"].record(Serving)
        make = partial(self._backend.scheduler, topology, plan, options, serving)
        return {"header": to_json(self._scheduler.replace(make).header)}

    def submit(self, request: Field) -> None:
        self._scheduler().submit(request.record(Submit))

    def abort(self, request: Field) -> None:
        self._scheduler().abort(request["request"].text())

    def tick(self, request: Field) -> Result:
        return {"trace": to_json(list(self._scheduler().tick(request.record(Tick))))}

    def _method(self, op: str) -> Callable[[Field], Result]:
        if op not in self._ops:
            raise Unsupported(f"this engine has no op {op!r}{suggestion(op, self._ops)}")
        if op in sequences.OPS:
            return self._sequences.answer
        method: Callable[[Field], Result] = getattr(self, op, self._ask_store)
        return method

    def _ask_store(self, request: Field) -> Result:
        return self._store.answer(request)

    @cached_property
    def _store(self) -> "ServedStore":
        from multikv_conformance.backends.protocol.served_store import ServedStore

        return ServedStore(self._backend, lambda: self._last_step)


def _text(line: bytes) -> str:
    try:
        return line.decode("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise BadInput(f"is not UTF-8 text (byte {error.start})") from None


def _plain(value: Any) -> object:
    """numpy's and torch's numbers and arrays."""
    return value.tolist()
