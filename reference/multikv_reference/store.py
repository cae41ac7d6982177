"""The store level, one token at a time. The contract's `Store` states each rule."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from multikv_contract import Container, Index, PagedSlot, Plan, RecurrentSlot, Step, Unsupported
from multikv_contract.store import Pooled, Pooling, Reading, Selection
from multikv_contract.topology import KvCache, PagedCache, StateCache, Topology
from multikv_reference.arithmetic import (
    attention,
    best_rows,
    delta_rule,
    pooled_row,
    recall,
    row_scores,
)
from multikv_reference.pages import (
    C,
    Pages,
    check_no_overlap,
    load_rows,
    load_tensor,
    save_row,
    save_tensor,
)
from multikv_reference.rows import decode, encode, number_bytes, scale_bytes
from multikv_reference.sizes import head_width, heads, row_bytes
from multikv_reference.tables import first_seen

Seen = tuple[list[int], Tensor]  # which rows of its request a token reads, and those: [rows, width]


class Token(NamedTuple):
    number: int  # in the step
    chunk: int
    position: int  # in its request


class RowStore:
    """Paged caches and states stand in two containers, each in the order of its slots."""

    def __init__(self, topology: Topology, plan: Plan, index: Index, memory: Tensor) -> None:
        check_no_overlap(plan)
        by_name = {cache.name: cache for cache in topology.caches}
        paged: list[Pages[PagedCache]] = []
        states: list[Pages[StateCache]] = []
        for entry in sorted(index.entries, key=lambda entry: entry.slot.value):
            cache, group = by_name[entry.name], plan.groups[entry.group.value]
            if isinstance(cache, StateCache):
                states.append(Pages(cache, entry.group, group, plan.pages[cache.name], memory))
                continue
            if row_bytes(cache) < number_bytes(cache) + sum(map(scale_bytes, cache.parts)):
                raise Unsupported(f"the rows of {cache.name!r} are packed in a form of their own")
            if group.block_tokens % cache.tokens_per_row:
                raise Unsupported(f"a row of {cache.name!r} would straddle two blocks")
            paged.append(Pages(cache, entry.group, group, plan.pages[cache.name], memory))
        self._paged, self._states = Container(PagedSlot, paged), Container(RecurrentSlot, states)
        self._index = index

    def begin(self, step: Step) -> None:
        self._index.attach(step)
        self._step = step
        self._tokens: list[Token] = []
        for chunk, (start, end) in enumerate(zip(step.starts, step.ends, strict=True)):
            for position in range(start, end):
                self._tokens.append(Token(len(self._tokens), chunk, position))
        for copy in step.copies:
            for container in (self._paged, self._states):
                for pages in container:
                    if pages.group_id == copy.group:
                        pages.block(copy.target).copy_(pages.block(copy.source))

    def write(self, slot: PagedSlot, rows: Tensor) -> None:
        pages = self._paged[slot]
        run = pages.cache.tokens_per_row
        last_of_run = [token for token in self._tokens if (token.position + 1) % run == 0]
        for token, data in zip(last_of_run, self._encoded(pages.cache, rows), strict=True):
            block, offset = divmod(self._token_slot(pages, token), pages.group.block_tokens)
            if block:
                save_row(pages, block, offset // run, data)

    def pool(self, slot: PagedSlot, rows: Tensor, pooling: Pooling) -> Tensor:
        pages, ratio = self._paged[slot], pooling.ratio
        fresh = decode(pages.cache, self._encoded(pages.cache, rows)).flatten(1)
        pooled = []
        for chunk, (start, end) in enumerate(zip(self._step.starts, self._step.ends, strict=True)):
            old, new = start // pages.cache.tokens_per_row, end // pages.cache.tokens_per_row
            runs = range(max(old - pooling.again, 0) // ratio, new // ratio)
            own, fresh = fresh[: new - old], fresh[new - old :]
            if not runs:
                continue
            firsts = [max(run - pooling.overlap, 0) * ratio for run in runs]
            members = torch.cat([self._rows(pages, chunk, range(firsts[0], old)), own])
            for run, first in zip(runs, firsts, strict=True):
                span = slice(first - firsts[0], (run + 1) * ratio - firsts[0])
                pooled.append(pooled_row(members[span], pooling))
        if not pooled:
            return pooled_row(torch.zeros(ratio, rows.shape[1]), pooling)[None][:0]
        return torch.stack(pooled)

    def select(
        self, keys: PagedSlot | Pooled, queries: Tensor, weights: Tensor, k: int
    ) -> Selection:
        rows = torch.zeros(len(self._tokens), k, dtype=torch.int32)
        counts = torch.zeros(len(self._tokens), dtype=torch.int32)
        for token, (visible, seen) in zip(self._tokens, self._keys(keys), strict=True):
            scores = row_scores(seen, queries[token.number], weights[token.number])
            best = best_rows(dict(zip(visible, scores, strict=True)), k)
            rows[token.number, : len(best)] = torch.tensor(best)
            counts[token.number] = len(best)
        return Selection(self._padded(rows), self._padded(counts))

    def attend(
        self,
        queries: Tensor,
        readings: Sequence[Reading],
        scale: float,
        sinks: Tensor | None = None,
        value_dim: int | None = None,
    ) -> Tensor:
        first = self._paged[readings[0].slot].cache
        for other in (self._paged[reading.slot].cache for reading in readings):
            if _row_form(other) != _row_form(first):
                raise Unsupported(f"{first.name!r} and {other.name!r} have rows of different forms")
        if isinstance(first, KvCache):
            key, value = slice(first.key_dim), slice(first.key_dim, None)
        else:
            key, value = slice(None), slice(value_dim)
        results = []
        for token, *read in zip(self._tokens, *map(self._read, readings), strict=True):
            seen = torch.cat([rows for _, rows in read]).view(-1, heads(first), head_width(first))
            query = queries[token.number].float() * scale
            results.append(attention(query, seen[..., key], seen[..., value], sinks))
        return self._padded(torch.stack(results))

    def taps(self, slot: RecurrentSlot, tensor: int, values: Tensor) -> Tensor:
        pages = self._states[slot]
        dtype = getattr(torch, pages.cache.tensors[tensor].dtype)
        values = values.to(dtype).to(torch.float32 if dtype.is_floating_point else torch.int64)
        windows = []
        for token in self._tokens:
            if token.position == self._step.starts[token.chunk]:
                state = self._state(pages, tensor, token).to(values.dtype)
                history = state.reshape(-1, state.shape[-1])
            windows.append(torch.cat([history, values[token.number, :, None]], dim=1))
            history = windows[-1][:, 1:]
            self._save_state(pages, tensor, token, history)
        return self._padded(torch.stack(windows))

    def convolve(
        self,
        slot: RecurrentSlot,
        tensor: int,
        values: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        silu: bool = False,
    ) -> Tensor:
        result = (self.taps(slot, tensor, values) * weight).sum(dim=-1)
        if bias is not None:
            result = result + bias
        return result * result.sigmoid() if silu else result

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
        pages = self._states[slot]
        results = torch.zeros(values.shape)
        for token in self._tokens:
            if token.position == self._step.starts[token.chunk]:
                state = self._state(pages, tensor, token).float()
            at = token.number
            state = delta_rule(state, keys[at], values[at], log_decay[at], beta[at])
            results[at] = recall(state, queries[at])
            self._save_state(pages, tensor, token, state)
        return results

    def _encoded(self, cache: PagedCache, rows: Tensor) -> Tensor:
        """The step's new rows, without its padding: [rows, heads, bytes]."""
        real = rows[: len(rows) - self._step.padding]
        return encode(cache, real.reshape(len(real), heads(cache), head_width(cache)))

    def _padded(self, results: Tensor) -> Tensor:
        return torch.cat([results, results.new_zeros(self._step.padding, *results.shape[1:])])

    def _keys(self, keys: PagedSlot | Pooled) -> Iterator[Seen]:
        """For each token, the keys that it sees."""
        if not isinstance(keys, Pooled):
            yield from self._read(Reading(keys))
            return
        for token in self._tokens:
            before = sum(end // keys.tokens_per_row for end in self._step.ends[: token.chunk])
            count = (token.position + 1) // keys.tokens_per_row
            yield list(range(count)), keys.rows[before : before + count]

    def _read(self, reading: Reading) -> Iterator[Seen]:
        """For each token, the rows that it reads. Those of a chunk's tokens are loaded together."""
        pages = self._paged[reading.slot]
        for chunk, tokens in groupby(self._tokens, lambda token: token.chunk):
            wanted = [_wanted(pages.cache, reading.selection, token) for token in tokens]
            places = {row: place for place, row in enumerate(sorted(set().union(*wanted)))}
            loaded = self._rows(pages, chunk, places)
            for rows in wanted:
                yield rows, loaded[np.array([places[row] for row in rows], np.int64)]

    def _block(self, pages: Pages[C], chunk: int, column: int) -> int:
        table = self._index.block_table_for_group(pages.group_id)
        assert table is not None, "no step has begun"
        return int(table[chunk, column])

    def _token_slot(self, pages: Pages[C], token: Token) -> int:
        return int(self._step.slots[pages.group_id.value][token.number])

    def _rows(self, pages: Pages[PagedCache], chunk: int, rows: Iterable[int]) -> Tensor:
        """Rows of the chunk's request, through its block table, a page at a time: [rows, width]."""
        cache = pages.cache
        in_page = pages.group.block_tokens // cache.tokens_per_row
        found = [torch.zeros(0, heads(cache), row_bytes(cache), dtype=torch.uint8)]
        for column, own in groupby(rows, lambda row: row // in_page):
            block = self._block(pages, chunk, 0 if pages.group.keep == "ring" else column)
            found.append(load_rows(pages, block, [row % in_page for row in own]))
        return decode(cache, torch.cat(found)).flatten(1)

    def _state(self, pages: Pages[StateCache], tensor: int, token: Token) -> Tensor:
        """The state before a chunk's first token. A new request's block holds old bytes."""
        if token.position == 0:
            return torch.zeros(pages.cache.tensors[tensor].shape)
        return load_tensor(pages, self._block(pages, token.chunk, 0), tensor)

    def _save_state(
        self, pages: Pages[StateCache], tensor: int, token: Token, state: Tensor
    ) -> None:
        if block := self._token_slot(pages, token):
            save_tensor(pages, block, tensor, state)


def _row_form(cache: PagedCache) -> tuple[int, int, int]:
    return heads(cache), head_width(cache), cache.key_dim if isinstance(cache, KvCache) else 0


def _wanted(cache: PagedCache, selection: Selection | None, token: Token) -> list[int]:
    rows = visible_rows(cache, token.position)
    if selection is not None:
        rows = selection.rows[token.number, : selection.counts[token.number]].tolist()
    return rows


def visible_rows(cache: PagedCache, position: int) -> list[int]:
    """The rows whose last token is one that the token at `position` sees."""
    if cache.keep == "ring":
        raise Unsupported(f"{cache.name!r} is a ring, which only pool reads")
    seen = range(first_seen(cache.keep, cache.span, position), position + 1)
    run = cache.tokens_per_row
    return [token // run for token in seen if (token + 1) % run == 0]
