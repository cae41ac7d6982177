"""Smaller forms of the parts that every kind of case is made of."""

from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields, replace
from typing import Any, TypeVar

from multikv_contract import Admit, Batch

T = TypeVar("T")


def without_some(items: Sequence[T]) -> Iterator[tuple[T, ...]]:
    """The items less one half, less one quarter, and so on down to less one; the last first."""
    size = (len(items) + 1) // 2
    while size:
        for end in range(len(items), 0, -size):
            yield (*items[: max(0, end - size)], *items[end:])
        size //= 2


def defaulted(record: Any) -> Iterator[Any]:
    """The record with one more of its fields at the default."""
    for field in fields(record):
        if field.default not in (MISSING, getattr(record, field.name)):
            yield replace(record, **{field.name: field.default})


def smaller_event(event: object) -> Iterator[Any]:
    if isinstance(event, Admit):
        yield from (replace(event, prompt=prompt) for prompt in shorter(event.prompt))
    if isinstance(event, Batch):
        yield from (Batch(chunks) for chunks in without_some(event.chunks) if chunks)
        for number, chunk in enumerate(event.chunks):
            for tokens in shorter(chunk.tokens):
                short = replace(chunk, tokens=tokens, drafts=min(chunk.drafts, len(tokens) - 1))
                yield Batch((*event.chunks[:number], short, *event.chunks[number + 1 :]))


def shorter(tokens: tuple[int, ...]) -> list[tuple[int, ...]]:
    lengths = sorted({1, len(tokens) // 2, len(tokens) - 1})
    return [tokens[:length] for length in lengths if 0 < length < len(tokens)]
