"""Moving a request's parts out of a store and into it, by the contract's own operations."""

from collections.abc import Mapping, Sequence
from math import prod

import torch

from multikv_contract import Index, Pooling, Step, Store
from multikv_models.cache.anatomy import Anatomy
from multikv_models.cache.parts import Contents


class Transfer:
    """Each method works on the step that the store last began, and finds its caches by name."""

    def __init__(self, anatomy: Anatomy, index: Index, store: Store, device: str) -> None:
        self._anatomy, self._index, self._store, self._device = anatomy, index, store, device

    def load(self, step: Step) -> list[Contents]:
        """What each chunk's request kept before the step. The states must be saved afterwards.

        Runs of one row pool to the rows themselves, and a state is the first token's history.
        """
        batch: list[Contents] = [{} for _ in step.starts]
        if not any(step.starts):
            return batch
        spans = list(zip(step.starts, step.ends, strict=True))
        for rows in self._anatomy.rows:
            run = rows.cache.tokens_per_row
            again = max(rows.kept(start) for start in step.starts)
            olds = [min(start // run, again) for start in step.starts]
            news = [end // run - start // run for start, end in spans]
            blank = torch.zeros(sum(news), rows.width, device=self._device)
            slot = self._index.resolve(rows.cache.name).paged
            read = self._store.pool(slot, blank, Pooling(1, again=again))
            own = torch.split(read, [old + new for old, new in zip(olds, news, strict=True)])
            for kept, start, old, seen in zip(batch, step.starts, olds, own, strict=True):
                kept[rows] = seen[old - rows.kept(start) : old]
        lengths = [end - start for start, end in spans]
        for state in self._anatomy.states:
            blank = state.like.new_zeros(sum(lengths), prod(state.shape), device=self._device)
            place = self._index.resolve(state.name).recurrent
            windows = self._store.taps(place, state.number, blank)
            for kept, window in zip(batch, torch.split(windows, lengths), strict=True):
                kept[state] = window[0, :, 0].clone()
        return batch

    def save_rows(self, added: Sequence[Contents]) -> None:
        """`added` holds the step's new rows, in the order of its tokens."""
        for rows in self._anatomy.rows:
            new = torch.cat([own[rows] for own in added]).to(self._device)
            self._store.write(self._index.resolve(rows.cache.name).paged, new)

    def save_states(self, tokens: int, after: Mapping[int, Contents]) -> None:
        """`after` holds the states after each of the step's `tokens` tokens that has a slot."""
        for state in self._anatomy.states:
            values = state.like.new_zeros(tokens, prod(state.shape), device=self._device)
            for token, kept in after.items():
                values[token] = kept[state]
            self._store.taps(self._index.resolve(state.name).recurrent, state.number, values)
