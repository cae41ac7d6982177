"""Faulty stores."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from multikv_contract import (
    Container,
    Index,
    PagedCache,
    PagedSlot,
    Plan,
    Pooled,
    Reading,
    RecurrentSlot,
    StateCache,
    Topology,
)
from multikv_reference.pages import C, Pages, load_tensor
from multikv_reference.sizes import content_bytes
from multikv_reference.store import RowStore, Seen, Token


class _Store(RowStore):
    """The reference, with each cache's pages passed through `_changed`."""

    def __init__(self, topology: Topology, plan: Plan, index: Index, memory: Tensor) -> None:
        super().__init__(topology, plan, index, memory)
        self._paged = Container(PagedSlot, map(self._changed, self._paged))
        self._states = Container(RecurrentSlot, map(self._changed, self._states))

    def _changed(self, pages: Pages[Any]) -> Pages[Any]:
        return pages

    def _chunk_tokens(self, token: Token) -> int:
        return self._step.ends[token.chunk] - self._step.starts[token.chunk]


class DenseStride(_Store):
    """Blocks of a padded page are taken to lie closer together, by its padding."""

    def _changed(self, pages: Pages[Any]) -> Pages[Any]:
        padding = pages.page.bytes - content_bytes(
            replace(pages.cache, block_tokens=pages.group.block_tokens)
        )
        stride = pages.page.stride - padding
        return replace(pages, page=replace(pages.page, stride=stride))


class _NarrowPages(Pages[C]):
    def block(self, block: int) -> Tensor:
        start = self.page.offset + block * self.page.stride % 2**32
        return self.memory[start : start + self.page.bytes]


class NarrowOffsets(_Store):
    """A block's offset is computed in 32 bits."""

    def _changed(self, pages: Pages[Any]) -> Pages[Any]:
        return _NarrowPages(**vars(pages))


class OversizedView(_Store):
    """A page's view is a whole stride long, so a copy runs on into the next block."""

    def _changed(self, pages: Pages[Any]) -> Pages[Any]:
        return replace(pages, page=replace(pages.page, bytes=pages.page.stride))


class MaskByProduct(_Store):
    """The unwritten rows of the last block are masked by a weight of zero, which NaN survives."""

    def attend(
        self,
        queries: Tensor,
        readings: Sequence[Reading],
        scale: float,
        sinks: Tensor | None = None,
        value_dim: int | None = None,
    ) -> Tensor:
        results = super().attend(queries, readings, scale, sinks, value_dim)
        for pages in (self._paged[reading.slot] for reading in readings):
            size, run = pages.group.block_tokens, pages.cache.tokens_per_row
            for token in self._tokens:
                end = self._step.ends[token.chunk]
                unwritten = range(end // run, (end + -end % size) // run)
                results[token.number] += 0 * self._rows(pages, token.chunk, unwritten).sum()
        return results


class RingFromZero(_Store):
    """A ring that has wrapped is read as if its oldest row stood in its first place."""

    def _rows(self, pages: Pages[PagedCache], chunk: int, rows: Iterable[int]) -> Tensor:
        if pages.group.keep == "ring":
            oldest = max(self._step.starts[chunk] - pages.group.block_tokens, 0)
            rows = [row - oldest // pages.cache.tokens_per_row for row in rows]
        return super()._rows(pages, chunk, rows)


class ShortPromptAsDecode(_Store):
    """A prompt of one token is taken for a decode, and reads the state that its block holds."""

    def _state(self, pages: Pages[StateCache], tensor: int, token: Token) -> Tensor:
        if self._chunk_tokens(token) > 1:
            return super()._state(pages, tensor, token)
        return load_tensor(pages, self._block(pages, token.chunk, 0), tensor)


class ContinuationAsPrefill(_Store):
    """A continuation of several tokens is taken for a new prompt, and drops the state."""

    def _state(self, pages: Pages[StateCache], tensor: int, token: Token) -> Tensor:
        state = super()._state(pages, tensor, token)
        return torch.zeros_like(state) if self._chunk_tokens(token) > 1 else state


class WindowOfGroup(_Store):
    """Attention masks by what the group keeps, not by the cache's own window."""

    def _changed(self, pages: Pages[Any]) -> Pages[Any]:
        if isinstance(pages.cache, StateCache):
            return pages
        cache = replace(pages.cache, keep=pages.group.keep, span=pages.group.span)
        return replace(pages, cache=cache)


class SelectWithinChunk(_Store):
    """The indexer scores only the rows of the current chunk."""

    def _keys(self, keys: PagedSlot | Pooled) -> Iterator[Seen]:
        run = (keys if isinstance(keys, Pooled) else self._paged[keys].cache).tokens_per_row
        for token, (rows, seen) in zip(self._tokens, super()._keys(keys), strict=True):
            earlier = sum(row < self._step.starts[token.chunk] // run for row in rows)
            yield rows[earlier:], seen[earlier:]
