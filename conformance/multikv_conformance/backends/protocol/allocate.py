"""An engine's allocator."""

from collections.abc import Sequence

from multikv_conformance.backends.protocol.connection import Connection
from multikv_conformance.backends.protocol.fields import Field
from multikv_conformance.backends.protocol.messages import in_full, read_step
from multikv_contract import Chunk, EventRefused, GroupId, Step
from multikv_contract.limits import MAX_BLOCK_ID

_REFUSALS = tuple(EventRefused.__subclasses__())


def open_allocator(
    connection: Connection, fields: dict[str, object], groups: int
) -> "EngineAllocator":
    answer = connection.ask("allocator", fields)
    kind = ScheduledAllocator if answer["scheduled"].value is True else EngineAllocator
    return kind(connection, groups)


class EngineAllocator:
    """One `holdings` request after an event answers all the questions about tables and counts."""

    def __init__(self, connection: Connection, groups: int) -> None:
        self._connection, self._groups = connection, groups
        self._requests: list[str] = []
        self._holdings: tuple[list[int], dict[str, list[list[int]]]] | None = None

    def admit(self, request: str, prompt: Sequence[int]) -> int:
        hit = self._event("admit", request=request, prompt=list(prompt))["hit"].count()
        self._requests.append(request)
        return hit

    def step(self, chunks: Sequence[Chunk]) -> Step:
        answer = self._event("step", chunks=in_full(list(chunks)))
        step = read_step(answer)
        if len(step.starts) != len(chunks):
            raise answer["starts"].wrong(f"{len(chunks)} items, one for each chunk")
        ends = [start + len(c.tokens) for start, c in zip(step.starts, chunks, strict=True)]
        if step.ends != ends:
            raise answer["ends"].wrong(f"{ends}, each start plus its chunk's tokens")
        return step

    def rollback(self, request: str, tokens: int) -> None:
        self._event("rollback", request=request, tokens=tokens)

    def fork(self, request: str, child: str) -> None:
        self._event("fork", request=request, child=child)
        self._requests.append(child)

    def preempt(self, request: str) -> None:
        self._event("preempt", request=request)

    def resume(self, request: str) -> int:
        return self._event("resume", request=request)["hit"].count()

    def free(self, request: str) -> None:
        self._event("free", request=request)
        self._requests = [name for name in self._requests if name != request]

    def block_table(self, request: str, group: GroupId) -> list[int]:
        return list(self._held()[1][request][group.value])

    def num_free_blocks(self, group: GroupId) -> int:
        return self._held()[0][group.value]

    def _event(self, op: str, **fields: object) -> Field:
        self._holdings = None
        return self._connection.ask(op, fields, _REFUSALS)

    def _held(self) -> tuple[list[int], dict[str, list[list[int]]]]:
        if self._holdings is None:
            answer = self._connection.ask("holdings", {"requests": self._requests})
            free = [count.count() for count in self._by_group(answer["free"])]
            tables = {
                name: [row.counts(MAX_BLOCK_ID) for row in self._by_group(answer["tables"][name])]
                for name in self._requests
            }
            self._holdings = free, tables
        return self._holdings

    def _by_group(self, field: Field) -> list[Field]:
        items = field.items()
        if len(items) != self._groups:
            raise field.wrong(f"{self._groups} items, one for each group")
        return items


class ScheduledAllocator(EngineAllocator):
    """One that stands behind a scheduler, which splits a chunk into passes."""

    def next_pass(self, chunk: Chunk) -> int:
        return self._connection.ask("next_pass", {"chunk": in_full(chunk)})["tokens"].count(1)
