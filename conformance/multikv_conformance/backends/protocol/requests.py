"""What a server reads from requests, and what it keeps between them."""

from collections.abc import Callable
from typing import Generic, TypeVar

from multikv_conformance.backends.protocol.fields import Field
from multikv_contract import BadInput, Chunk
from multikv_contract.formats import from_json

T = TypeVar("T")


def record(request: Field, key: str, kind: type[T]) -> T:
    """A topology, a plan or options."""
    request[key].names()
    try:
        return from_json(kind, request[key].value)
    except BadInput as error:
        raise error.inside(key) from None


def read_chunk(chunk: Field) -> Chunk:
    tokens, drafts = tuple(chunk["tokens"].counts()), chunk["drafts"].count_or_none()
    return Chunk(chunk["request"].text(), tokens, drafts or 0)


def read_chunks(request: Field) -> tuple[Chunk, ...]:
    return tuple(map(read_chunk, request["chunks"].items()))


class Opened(Generic[T]):
    """What the last request with the op `op` made. Calling it gives that."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._value: T | None = None

    def __call__(self) -> T:
        if self._value is None:
            raise BadInput(f"must follow a request with the op {self._op}", "op")
        return self._value

    def replace(self, make: Callable[[], T]) -> T:
        """The old value goes first, so that a failure leaves none and two pools never coexist."""
        self._value = None
        self._value = make()
        return self._value
