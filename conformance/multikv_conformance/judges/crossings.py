"""Every optional argument crossed with every other, at the end of a long context.

One row among thousands changes a mean by less than the tolerance, and so does a small sink. So a
key spells its row's number, for heads that ask for the oldest and the newest, and sinks are heavy.
"""

from itertools import product
from math import log, prod

import torch
from torch import Tensor

from multikv_conformance.judges.operations import (
    MOST_READING,
    Operations,
    Result,
    Results,
    selected,
)
from multikv_conformance.judges.tags import key_dim, visible
from multikv_contract import (
    LatentCache,
    PagedCache,
    PagedSlot,
    Pooled,
    Pooling,
    Reading,
    RecurrentSlot,
    Selection,
    StateCache,
)
from multikv_reference.sizes import head_width, heads

_PLACES = 8 ** torch.arange(5)  # octal digits are exact in every dtype
_SPELT = len(_PLACES) + 1
_HEADS = ("the newest row", "the oldest row", "all rows, nearly alike", "a few rows")
_SELECTED = 2048
_FEW_TOKENS = 8
_RATIOS = (4, 128)


class Crossings(Operations):
    """Attention and selection wait for the last tokens before `max_len`."""

    @property
    def _is_far(self) -> bool:
        longest = max(end for _, end in self._spans)
        return self._tokens <= MOST_READING and longest > self._case.options.max_len - MOST_READING

    def _paged(self, cache: PagedCache, slot: PagedSlot) -> Results:
        numbers = self._new_rows(cache.tokens_per_row)
        rows = self._spelling(numbers, heads(cache), head_width(cache), cache.layer % 7 + 1)
        rows = self._draw.given(rows.flatten(1), getattr(torch, cache.dtype))
        if self._is_far or cache.keep == "ring":
            yield from self._pool(cache, slot, rows)
        self._store.write(slot, rows)
        if self._is_far and cache.keep != "ring":
            yield from self._attend(cache, slot)
            is_decode = self._tokens == len(self._spans)
            if is_decode or cache.tokens_per_row > 1:
                yield from self._select(slot, key_dim(cache), 600, self._steps)
            if is_decode and cache.keep == "all":
                yield from self._select(slot, key_dim(cache), _SELECTED, self._steps + 1)

    def _pool(self, cache: PagedCache, slot: PagedSlot, rows: Tensor) -> Results:
        """Short and long runs in each form, again as far back as the cache keeps rows."""
        seen = [visible(cache, start) for start, _ in self._spans]
        kept = min((len(own) - 1 for own in seen if own.start), default=2**20)
        if cache.keep == "ring":
            kept = cache.block_tokens - self._case.options.draft_tokens
        forms = product(_RATIOS if self._is_far else _RATIOS[1:], ("mean", "gated", "overlapping"))
        for number, (ratio, form) in enumerate(forms):
            if kept < 2 * ratio or (number + self._steps) % 3:
                continue
            again = min(kept - 2 * ratio, 2**20 if (ratio, form) == (4, "mean") else 130)
            bias = None if form == "mean" else self._draw.normal(ratio, rows.shape[1] // 4 * 2)
            got = self._store.pool(slot, rows, Pooling(ratio, bias, form == "overlapping", again))
            yield Result(f"{form} pool of {ratio} rows, again {again}", got, by_token=False)

    def _attend(self, cache: PagedCache, slot: PagedSlot) -> Results:
        """A step takes half of the ways, in which any three arguments meet in all their forms.

        A chunk takes half of those, and the next layer the other half.
        """
        other, is_latent = self._partner(cache), isinstance(cache, LatentCache)
        queries = torch.randn(
            self._tokens, heads(cache), len(_HEADS), key_dim(cache), generator=self._draw.random
        )
        queries *= torch.tensor([0, 0, 0.1, 2])[:, None]
        ramp = torch.cat([torch.tensor([128]), 1024 * _PLACES])
        queries[..., :_SPELT] = torch.tensor([1, -1, 0, 0])[:, None] * ramp
        even = log(max(len(visible(cache, end - 1)) for _, end in self._spans) + 1)
        sinks = self._draw.given(torch.tensor([-1e9, -1e9, even, 0]).repeat(heads(cache)))
        queries = self._draw.given(queries.flatten(1, 2), torch.bfloat16)
        for has_sinks, selects, joins in product((False, True), repeat=3):
            parity = has_sinks + selects + joins
            narrows = is_latent and (parity + self._steps) % 2 == 1
            if (joins and not other) or (self._tokens > _FEW_TOKENS and (parity + cache.layer) % 2):
                continue
            readings = [Reading(slot, self._selection(cache) if selects else None)]
            if joins and other is not None:
                readings.append(Reading(self._dirty.index.resolve(other.name).paged))
            value_dim = key_dim(cache) - 8 if narrows else None
            got = self._store.attend(
                queries, readings, 0.25, sinks if has_sinks else None, value_dim
            )
            given = {"sinks": has_sinks, "value_dim": narrows, "a selection": selects}
            given[f"a reading of {other and other.name}"] = joins
            what = ", with ".join(["attend", *(name for name in given if given[name])])
            yield Result(what, got, inputs=tuple(f"a query for {h}" for h in _HEADS) * heads(cache))

    def _partner(self, cache: PagedCache) -> PagedCache | None:
        """The last cache before this one, and so already written, that has rows of its shape."""
        caches = self._case.topology.caches
        for other in reversed(caches[: caches.index(cache)]):
            if isinstance(other, StateCache) or other.keep == "ring":
                continue
            if all(of(other) == of(cache) for of in (heads, key_dim, head_width)):
                return other
        return None

    def _selection(self, cache: PagedCache) -> Selection:
        """Most of what each token sees, as far as there is room."""
        rows = torch.zeros(self._tokens, _SELECTED, dtype=torch.int32)
        counts = torch.zeros(self._tokens, dtype=torch.int32)
        for token, position in enumerate(self._new_rows()):
            seen = visible(cache, position)
            counts[token] = count = min(len(seen) - len(seen) // 8, _SELECTED)
            chosen = torch.randperm(len(seen), generator=self._draw.random)[:count]
            rows[token, :count] = chosen.sort().values + seen.start
        return Selection(self._draw.given(rows), self._draw.given(counts))

    def _pooled_keys(self) -> Results:
        if self._is_far:
            numbers = [row for _, end in self._spans for row in range(end // 16)]
            keys = self._draw.given(self._spelling(numbers, 1, 16, 1)[:, 0])
            yield from self._select(Pooled(keys, 16), 16, 200, self._steps)

    def _select(self, keys: PagedSlot | Pooled, width: int, k: int, turn: int) -> Results:
        """Scores with many ties, or for every other token, close ones that rise with the row."""
        queries = torch.randint(-2, 3, (self._tokens, 2, width), generator=self._draw.random)
        rising = queries[turn % 2 :: 2].zero_()
        rising[:, 0, :_SPELT] = torch.cat([torch.tensor([2**20]), _PLACES])
        weights = torch.tensor([2, -1]).repeat(self._tokens, 1)
        queries, weights = (self._draw.given(numbers.float()) for numbers in (queries, weights))
        yield from selected(self._store.select(keys, queries, weights, k), f" of k = {k}")

    def _state(self, cache: StateCache, slot: RecurrentSlot, number: int) -> Results:
        """Decay and beta are slight, so that a state remembers across many tiles."""
        shape, draw = cache.tensors[number].shape, self._draw
        if len(shape) == 3:
            count, keys, values = shape
            shapes = [(self._tokens, count, n) for n in (keys, keys, values, keys, 1)]
            q, k, v, decay, beta = (torch.randn(s, generator=draw.random) for s in shapes)
            inputs = q, k / keys**0.5, v, -decay.abs() / 1024, beta[..., 0].sigmoid() / 16
            yield Result("delta", self._store.delta(slot, number, *map(draw.given, inputs)))
        else:
            yield self._history(cache, slot, number, draw.normal(self._tokens, prod(shape[:-1])))

    def _spelling(self, numbers: list[int], count: int, width: int, mark: int) -> Tensor:
        """[rows, count, width]: the cache's mark, the row's digits, and small whole numbers."""
        rows = torch.randint(5, (len(numbers), count, width), generator=self._draw.random)
        rows[..., 0] = mark
        rows[..., 1:_SPELT] = torch.tensor(numbers).long()[:, None, None] // _PLACES % 8
        return rows.float()
