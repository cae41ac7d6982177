"""The store level: tagged reads. With no model, each token must read its rows and no others.

Every read goes through one of the six operations, with inputs for which the right result is a
tag or a sum of tags. Results are rounded only to undo a softmax's division.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from multikv_conformance.judges.allocate import Stepped
from multikv_conformance.judges.dirty import DirtyStore
from multikv_conformance.judges.placement import Placement
from multikv_conformance.judges.tags import (
    Ints,
    key_dim,
    number_bits,
    tag_numbers,
    tagged_rows,
    visible,
)
from multikv_conformance.judges.whereabouts import Whereabouts, located
from multikv_conformance.traits import EPSILON
from multikv_conformance.verdict.finding import mismatch
from multikv_contract import (
    Cache,
    Convolves,
    KvCache,
    PagedCache,
    Pooling,
    Reading,
    StateCache,
)
from multikv_reference.sizes import heads

_SELECTED = 3
_GATHERED = 8
_SHARP = 256  # logits this far apart leave a softmax one row
_WEIGHTS = (1, -2, 3, -1, 2, -3, 4)  # of a convolution, whose sums stay exact in 16 bits
_RULES = {
    "pool": "A request reads back the rows that its own prefix wrote.",
    "attend": "A token sees each row of its cache's own span once, and none after itself.",
    "select": "The best visible rows are selected, in ascending order; the lower wins a tie.",
    "taps": "A state continues its own request, from zero at position 0.",
    "convolve": "A state continues its own request, from zero at position 0.",
    "delta": "A state continues its own request, from zero at position 0.",
}


class _Token(NamedTuple):
    chunk: int
    request: str
    position: int

    def __str__(self) -> str:
        return f"token {self.position} of {self.request}"


class _Row(NamedTuple):
    chunk: int
    request: str
    position: int  # among its request's rows

    def __str__(self) -> str:
        return f"row {self.position} of {self.request}"


class TaggedReads:
    """Runs steps on a backend's store."""

    def __init__(self, dirty: DirtyStore) -> None:
        self._dirty, self._store, self._index = dirty, dirty.store, dirty.index
        self._caches, self._options, self._plan = dirty.topology.caches, dirty.options, dirty.plan
        self._placement = Placement(dirty.plan, dirty.memory)
        self._blocks = {name: g.block_tokens for g in dirty.plan.groups for name in g.caches}
        self._steps = 0

    def run(self, stepped: Stepped) -> list[int]:
        """Judges one step. Returns, for each cache, a checksum of what its reads returned."""
        self._placement.watch()
        self._dirty.begin(stepped)
        self._steps += 1
        self._stepped, self._sums = stepped, {cache.name: 0 for cache in self._caches}
        self._tokens = [
            _Token(number, chunk.request, position)
            for number, chunk in enumerate(stepped.chunks)
            for position in range(stepped.step.starts[number], stepped.step.ends[number])
        ]
        # Every cache is written before any page is read, so that a stray write is seen.
        written = []
        for cache in self._caches:
            if isinstance(cache, StateCache):
                self._continue_state(cache)
            else:
                rows = [tagged_rows(cache, h, self._options.max_len) for h in stepped.histories]
                self._gather_and_write(cache, rows)
                written.append((cache, rows))
        self._placement.check(stepped, written)
        for cache, rows in written:
            if cache.keep != "ring":
                self._attend(cache, rows)
                self._select(cache, rows)
        return list(self._sums.values())

    def _gather_and_write(self, cache: PagedCache, rows: list[Ints]) -> None:
        run, slot = cache.tokens_per_row, self._index.resolve(cache.name).paged
        kept = {
            "all": _GATHERED * run,
            "window": (cache.span or 0) - 1,
            "chunk": 0,
            "ring": max(0, self._blocks[cache.name] - self._options.draft_tokens),
        }
        again = kept[cache.keep] // run
        flat = [own.reshape(len(own), prod(own.shape[1:])) for own in rows]
        olds = [start // run for start in self._stepped.step.starts]
        fresh = self._tensor(
            np.concatenate([own[old:] for own, old in zip(flat, olds, strict=True)])
        )
        places = [
            (c, row)
            for c, old in enumerate(olds)
            for row in range(max(0, old - again), len(flat[c]))
        ]
        got = self._store.pool(slot, fresh, Pooling(1, again=again))
        expected = np.array([flat[c][row] for c, row in places]).reshape(
            len(places), fresh.shape[1]
        )
        names = [_Row(c, self._stepped.chunks[c].request, row) for c, row in places]

        def explain(number: int, result: NDArray[Any]) -> tuple[str, str]:
            for chunk, own in zip(self._stepped.chunks, flat, strict=True):
                for row in np.flatnonzero((own == result).all(axis=1)):
                    return "its own tags", f"those of row {row} of {chunk.request}"
            return "its own tags", "others"

        self._compare(cache, "pool", names, expected, got, explain=explain)
        self._store.write(slot, fresh)

    def _attend(self, cache: PagedCache, rows: list[Ints]) -> None:
        """One query weighs all rows alike. Four ask for the rows at and beyond the two edges."""
        bits = np.arange(number_bits(cache, self._options.max_len))
        probes = 5 if len(bits) else 1
        queries = np.zeros((len(self._tokens), heads(cache), probes, key_dim(cache)))
        values = [_values(cache, own) for own in rows]
        expected = np.zeros((*queries.shape[:3], values[0].shape[2]), np.int64)
        scales = np.ones((len(self._tokens), 1, probes, 1))
        for number, token in enumerate(self._tokens):
            seen, own = visible(cache, token.position), values[token.chunk]
            expected[number, :, 0] = own[seen.start : seen.stop].sum(axis=0)
            scales[number, 0, 0] = max(len(seen), 1)
            edges = (seen.start, max(seen.start - 1, 0), max(seen.stop - 1, 0), seen.stop)
            for probe, asked in zip(range(1, probes), edges, strict=False):
                # Each agreeing bit outweighs all lower ones, so the least `row ^ asked` wins.
                queries[number, :, probe, : len(bits)] = ((asked >> bits & 1) * 2 - 1) << bits
                if seen:
                    expected[number, :, probe] = own[min(seen, key=asked.__xor__)]
        reading = Reading(self._index.resolve(cache.name).paged)
        got = self._store.attend(self._tensor(queries * 2 * _SHARP).flatten(1, 2), [reading], 0.5)

        def explain(number: int, result: NDArray[Any]) -> tuple[str, str]:
            seen = visible(cache, self._tokens[number].position)
            own = values[self._tokens[number].chunk]
            wanted = f"rows {seen.start} to {seen.stop - 1}" if seen else "no row"
            for probe in range(1, probes):
                for row in np.flatnonzero((own == result[:, probe]).all(axis=(1, 2))):
                    if row not in seen:
                        return wanted, f"row {row} as well"
            return wanted, "other rows"

        self._compare(cache, "attend", self._tokens, expected, got, scales, explain)

    def _select(self, cache: PagedCache, rows: list[Ints]) -> None:
        """Selects by whole-number scores, which often tie; then attends to that, with a sink."""
        count, slot = len(self._tokens), self._index.resolve(cache.name).paged
        prefixes = [self._stepped.histories[t.chunk].tags[t.position + 1] for t in self._tokens]
        queries = tag_numbers("query", prefixes, 2 * key_dim(cache)).reshape(count, 2, -1) % 3 - 1
        weights = np.tile([2, -1], (count, 1))
        chosen = np.zeros((count, _SELECTED + 1), np.int64)
        sums = []
        for number, token in enumerate(self._tokens):
            seen, own = visible(cache, token.position), rows[token.chunk]
            keys = own[seen.start : seen.stop, 0, : key_dim(cache)]
            scores = np.maximum(keys @ queries[number].T, 0) @ weights[number]
            best = np.sort(np.argsort(-scores, kind="stable")[:_SELECTED]) + seen.start
            chosen[number, : len(best)], chosen[number, -1] = best, len(best)
            sums.append(_values(cache, own)[best].sum(axis=0))
        selection = self._store.select(
            slot, self._tensor(queries), self._tensor(weights), _SELECTED
        )
        got = torch.cat([selection.rows, selection.counts[:, None]], dim=1)

        def explain(number: int, result: NDArray[Any]) -> tuple[str, str]:
            wanted, given = (row.astype(int).tolist() for row in (chosen[number], result))
            wanted, picked = wanted[: wanted[-1]], given[:-1][: max(given[-1], 0)]
            first = self._stepped.step.starts[self._tokens[number].chunk] // cache.tokens_per_row
            shape = ""
            if picked == wanted:
                shape = f", as {given[-1]} of {given[:-1]}"
            elif min(wanted, default=first) < first <= min(picked, default=first):
                shape = ", none from before this chunk"
            return f"rows {wanted}", f"rows {picked}{shape}"

        self._compare(cache, "select", self._tokens, chosen, got, explain=explain)
        even = self._tensor(np.zeros((count, heads(cache), key_dim(cache))))
        got = self._store.attend(even, [Reading(slot, selection)], 1.0, even[0, :, 0].clone())
        scales = chosen[:, -1, None, None] + 1.0
        self._compare(cache, "attend", self._tokens, np.array(sums), got, scales)

    def _continue_state(self, cache: StateCache) -> None:
        """A matrix keeps its last tags by the delta rule, one to a line; the rest, by taps."""
        slot = self._index.resolve(cache.name).recurrent
        for number, tensor in enumerate(cache.tensors):
            name, shape = f"{cache.name}/{number}", tensor.shape
            if len(shape) == 3 and tensor.dtype == "float32":
                windows = np.array(list(self._last_tags(name, shape[0] * shape[2], shape[1])))
                windows = windows.reshape(len(windows), shape[0], shape[2], shape[1])
                lines = np.eye(shape[1])[[token.position % shape[1] for token in self._tokens]]
                keys = self._tensor(lines[:, None].repeat(shape[0], axis=1))
                values, ones = self._tensor(windows[..., -1]), torch.ones_like(keys)
                got = self._store.delta(slot, number, ones, keys, values, ones * 0, ones[..., 0])
                self._compare(cache, "delta", self._tokens, windows.sum(axis=3), got)
                pairs = zip(windows, self._tokens, strict=True)
                saved = [np.roll(own, token.position + 1, 2).mT for own, token in pairs]
            elif shape:
                windows = np.array(list(self._last_tags(name, prod(shape[:-1]), shape[-1] + 1)))
                self._continue_history(cache, number, windows)
                saved = [own[:, 1:].reshape(shape) for own in windows]
            else:
                continue
            self._placement.check_state(self._stepped, cache, number, saved)

    def _continue_history(self, cache: StateCache, number: int, windows: Ints) -> None:
        """The checksum is of the windows, whichever operation read them."""
        slot, values = self._index.resolve(cache.name).recurrent, self._tensor(windows[..., -1])
        if not self._dirty.convolves(cache.tensors[number], self._steps + cache.layer):
            got = self._store.taps(slot, number, values)
            self._compare(cache, "taps", self._tokens, windows, got, explain=_history)
            return
        weight = np.resize(_WEIGHTS, windows.shape[1:])
        got = cast(Convolves, self._store).convolve(slot, number, values, self._tensor(weight))
        before = self._sums[cache.name]
        self._compare(cache, "convolve", self._tokens, (windows * weight).sum(axis=2), got)
        self._sums[cache.name] = _checksum(windows, before)

    def _last_tags(self, name: str, channels: int, count: int) -> Iterator[Ints]:
        """For each token, the tags of the last `count` tokens up to it: [channels, count]."""
        padded = [
            np.pad(tag_numbers(name, history.tags[1:], channels), ((count - 1, 0), (0, 0)))
            for history in self._stepped.histories
        ]
        for token in self._tokens:
            yield padded[token.chunk][token.position : token.position + count].T

    def _tensor(self, numbers: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(numbers, np.float32)).to(self._dirty.device)

    def _compare(
        self,
        cache: Cache,
        operation: str,
        places: Sequence[_Row | _Token],
        expected: Ints,
        result: Tensor,
        scales: NDArray[Any] | float = 1.0,
        explain: Callable[[int, NDArray[Any]], tuple[str, str]] | None = None,
    ) -> None:
        when, rule, name = f"{operation} at {self._stepped.subject}", _RULES[operation], cache.name
        if result.numel() != expected.size or len(result) != len(expected):
            raise mismatch("store", name, f"{when}, shape", expected.shape, result.shape, rule)
        got = np.round(result.double().cpu().numpy().reshape(expected.shape) * scales, 2)
        if operation == "attend":  # its weights and its result may each be rounded twice
            slack = 2 * EPSILON[self._dirty.traits.working_dtype(cache)] * expected
            got = np.where(abs(got - expected) <= slack, expected, got)
        for number in np.argwhere(got != expected)[:1, 0]:
            wanted, given = explain(number, got[number]) if explain else ("its own tags", "others")
            if np.isnan(got[number]).any():
                given = "NaN, from bytes that the request never wrote"
            place, where = places[number], Whereabouts(self._plan, self._stepped)
            failure = mismatch("store", name, f"{when}, {place}", wanted, given, rule)
            lines = [*where.of_chunk(name, place.chunk), self._block_read(cache, place, where)]
            raise located(failure, lines)
        self._sums[name] = _checksum(got, self._sums[name])

    def _block_read(self, cache: Cache, place: _Row | _Token, where: Whereabouts) -> str:
        """Whether the pool holds what was to be read, which tells a bad write from a bad read."""
        start, history = (
            self._stepped.step.starts[place.chunk],
            self._stepped.histories[place.chunk],
        )
        if isinstance(cache, StateCache):
            block = where.block(cache.name, place.chunk, start)
            if not start:
                return f"the state starts from zero, so block {block} must not be read"
            origin = "a prefix hit" if start == history.hit else "an earlier step"
            return f"block {block} must hold the state after token {start - 1}, from {origin}"
        run, own = cache.tokens_per_row, tagged_rows(cache, history, self._options.max_len)
        if isinstance(place, _Token):
            rows = visible(cache, place.position)
        elif place.position < start // run:
            rows = range(place.position, place.position + 1)
        else:
            return "the row is this step's own, so no block must be read"
        blocks = {row: where.block(cache.name, place.chunk, row * run) for row in rows}
        for row, block in blocks.items():
            if other := self._placement.holding(cache, block, row, own[row]):
                origin = ", inside the hit," if (row + 1) * run <= history.hit else ""
                return f"row {row}{origin} is read from block {block}, which holds {other} there"
        if not rows:
            return "the token sees no row, so no block must be read"
        return (
            f"blocks {list(dict.fromkeys(blocks.values()))} hold rows {rows[0]} to {rows[-1]} as"
            " written, so the read is at fault"
        )


def _checksum(numbers: NDArray[Any], before: int) -> int:
    return zlib.crc32(numbers.astype("<i8").tobytes(), before)


def _history(_token: int, window: NDArray[Any]) -> tuple[str, str]:
    dropped = not window[..., :-1].any()
    return "its own tags", "a history of zeros, as at position 0" if dropped else "others"


def _values(cache: PagedCache, rows: Ints) -> Ints:
    return rows[..., cache.key_dim :] if isinstance(cache, KvCache) else rows
