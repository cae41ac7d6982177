"""The calls of sparse attention, in the forms in which the real models make them."""

from typing import cast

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
    Convolves,
    PagedCache,
    PagedSlot,
    Pooling,
    Reading,
    RecurrentSlot,
    Selection,
    StateCache,
)
from multikv_reference.sizes import head_width, heads

_RUN, _SELECTED = 4, 3
_FEW_TOKENS = 3


class Sparse(Operations):
    """What is done with a cache follows from the last word of its name."""

    def _paged(self, cache: PagedCache, slot: PagedSlot) -> Results:
        role, draw = cache.name.rpartition(".")[2], self._draw
        shape = len(self._new_rows(cache.tokens_per_row)), heads(cache) * head_width(cache)
        if role == "indexer":  # whole numbers, so that no rounding decides a selection
            numbers = self._whole(*shape)
            rows = draw.given(numbers.where(numbers != 0, 3) * 2 ** self._whole(shape[0], 1).relu())
        else:
            rows = draw.given(torch.randn(shape, generator=draw.random) * self._sizes(*shape))
        kept = self._store.pool(slot, rows, Pooling(1, again=self._kept(cache)))
        yield Result("the rows that are kept", kept, unit=0, by_token=False)
        for what, pooling in self._poolings(role, cache):
            yield Result(what, self._store.pool(slot, rows, pooling), by_token=False)
        self._store.write(slot, rows)
        if self._tokens <= MOST_READING:
            yield from self._select(cache, slot) if role == "indexer" else ()
            for what, readings in self._readings(role, cache, slot):
                yield self._attend(what, cache, readings)

    def _whole(self, *shape: int) -> Tensor:
        return torch.randint(-2, 3, shape, generator=self._draw.random).float()

    def _sizes(self, count: int, width: int) -> Tensor:
        """Neighbouring rows, and groups of 64 in a row, have different scales."""
        return 2.0 ** -((torch.arange(count)[:, None] + torch.arange(width) // 64) % 3)

    def _kept(self, cache: PagedCache) -> int:
        if cache.keep == "ring":
            return cache.block_tokens - self._case.options.draft_tokens
        return cache.span - 1 if cache.span else self._case.options.max_len

    def _poolings(self, role: str, cache: PagedCache) -> list[tuple[str, Pooling]]:
        half = heads(cache) * head_width(cache) // 2
        if role == "compressor":
            return [
                ("gated pool", Pooling(2 * _RUN, self._draw.normal(2 * _RUN, half))),
                ("overlapping pool", Pooling(_RUN, self._draw.normal(_RUN, half), overlap=True)),
            ]
        return [("mean pool", Pooling(_RUN))] * 2 * (role == "tail" and heads(cache) == 1)

    def _select(self, cache: PagedCache, slot: PagedSlot) -> Results:
        """Equal weights, and weights of both signs; a k below and above what a token sees."""
        for count, k in ((4 if cache.parts else 3, _SELECTED), (2, 40)):
            queries = self._draw.given(self._whole(self._tokens, count, key_dim(cache)))
            weights = self._whole(self._tokens, count)
            weights = weights if cache.parts else torch.ones_like(weights)
            selection = self._store.select(slot, queries, self._draw.given(weights), k)
            yield from selected(selection, f", k = {k}")

    def _readings(
        self, role: str, cache: PagedCache, slot: PagedSlot
    ) -> list[tuple[str, list[Reading]]]:
        if role == "attn":
            return [
                ("selected runs and the tail", [Reading(slot, self._runs_and_tail())]),
                ("selected rows", [Reading(slot, self._some_rows(cache, ragged=True))]),
            ]
        if role == "window" and cache.parts:
            return [("a window", [Reading(slot)])]
        if role not in ("selected", "compressed"):
            return []
        window = Reading(self._dirty.index.resolve(f"layers.{cache.layer}.window").paged)
        if role == "compressed":
            return [("a window and compressed rows", [window, Reading(slot)])]
        selection = self._some_rows(cache, ragged=self._steps % 3 == 0)
        return [("a window and selected rows", [window, Reading(slot, selection)])]

    def _attend(self, what: str, cache: PagedCache, readings: list[Reading]) -> Result:
        """Logits differ by a few, so every row that is read changes some head's result."""
        shares = (3, 18, 2) if self._tokens <= _FEW_TOKENS else (2, 3)
        count = heads(cache) * shares[(self._steps + len(readings)) % len(shares)]
        queries = self._draw.normal(self._tokens, count, key_dim(cache))
        sinks = self._draw.normal(count) if cache.kind == "latent" and self._steps % 4 else None
        got = self._store.attend(queries, readings, 2 * key_dim(cache) ** -0.5, sinks)
        return Result(f"attend to {what}", got)

    def _runs_and_tail(self) -> Selection:
        chosen = []
        for position in self._new_rows():
            complete = (position + 1) // _RUN
            runs = self._sample(range(complete), _SELECTED)
            tokens = [run * _RUN + place for run in runs for place in range(_RUN)]
            chosen.append([*tokens, *range(complete * _RUN, position + 1)])
        return self._selection(chosen, (_SELECTED + 1) * _RUN)

    def _some_rows(self, cache: PagedCache, *, ragged: bool) -> Selection:
        """As many as there is room for; or, if `ragged`, from none to that many."""
        chosen = [
            self._sample(visible(cache, position), (token + 2) % 4 if ragged else _SELECTED)
            for token, position in enumerate(self._new_rows())
        ]
        return self._selection(chosen, _SELECTED)

    def _sample(self, rows: range, most: int) -> list[int]:
        order = torch.randperm(len(rows), generator=self._draw.random)
        return sorted(rows[place] for place in order[:most].tolist())

    def _selection(self, chosen: list[list[int]], width: int) -> Selection:
        rows = [own + [0] * (width - len(own)) for own in chosen]
        both = (torch.tensor(each).int() for each in (rows, list(map(len, chosen))))
        return Selection(*(each.to(self._dirty.device) for each in both))

    def _state(self, cache: StateCache, slot: RecurrentSlot, number: int) -> Results:
        """Four taps, spread over the history."""
        channels, history = cache.tensors[number].shape
        values = self._draw.normal(self._tokens, channels)
        if not self._tested.served.fuses:
            yield Result("taps", self._store.taps(slot, number, values))
            return
        weight = torch.randn(channels, history + 1, generator=self._draw.random)
        weight = self._draw.given(weight * (torch.arange(history + 1) % (history // 3) == 0))
        got = cast(Convolves, self._store).convolve(slot, number, values, weight, None, True)
        yield Result("convolve", got)

    def _pooled_keys(self) -> Results:
        yield from ()
