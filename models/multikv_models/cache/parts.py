"""The tensors that a layer of a transformers cache holds, as rows and states of our caches."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from multikv_contract import PagedCache, Unsupported

Layer = Any  # a layer of a transformers cache: its attributes depend on its class

STATE_FIELDS = ("conv_states", "recurrent_states", "compression_tails")


class Watched(DynamicCache):
    """Notes what a forward pass adds, since a window drops rows that the pool must still get."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self._added: dict[int, tuple[Tensor, Tensor]] = {}
        self._runs: dict[tuple[int, str], int] = {}

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self._added[layer_idx] = key_states, value_states
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        self._runs[layer_idx, name] = group_size
        return super().update_compressed_states(
            states, layer_idx, attention_mask, query_length, group_size, name, tail, groups
        )


def streams_of(layer: Layer) -> dict[str, Tensor]:
    """Its compressed rows by name. An older transformers has only an indexer's, one per token."""
    if getattr(layer, "indexer_keys", None) is not None:
        return {"indexer": layer.indexer_keys}
    return getattr(layer, "compressed_states", {})


@dataclass(frozen=True, eq=False)
class Rows:
    """A layer's compressed `stream`, or without one its keys and values: [batch, rows, width].

    `like` has their dtype and device, and `head` the widths of a key and a value.
    """

    cache: PagedCache
    like: Tensor
    width: int
    stream: str | None = None
    head: tuple[int, int] = (0, 0)

    def kept(self, length: int) -> int:
        """The rows before position `length` that a token from there on can see."""
        if self.cache.span is None:
            return length // self.cache.tokens_per_row
        if self.cache.keep == "chunk":
            return length % self.cache.span
        return min(length, self.cache.span - 1)

    def take(self, held: Watched, start: int, end: int) -> Tensor:
        """The rows that a forward pass over these positions has completed."""
        layer: Layer = held.layers[self.cache.layer]
        if self.stream is not None:
            run = self.cache.tokens_per_row
            return streams_of(layer)[self.stream][:, start // run : end // run]
        keys, values = held._added.pop(self.cache.layer, (None, None))
        if keys is None or values is None or layer.get_seq_length() != end:
            raise Unsupported(f"layer {self.cache.layer} does not cache one row for each token")
        return torch.cat([keys, values], dim=-1).transpose(1, 2).flatten(2)

    def put(self, layer: Layer, rows: Tensor, length: int) -> None:
        rows = rows.to(self.like)
        if self.stream is not None:
            if hasattr(layer, "compressed_states"):
                layer.compressed_states[self.stream] = rows
            else:
                layer.indexer_keys = rows
            return
        if self.cache.span is not None:  # transformers holds a chunk as a window, and masks it
            rows = pad(rows, (0, 0, min(length, self.cache.span - 1) - rows.shape[1], 0))
            layer.cumulative_length = length
        heads = torch.unflatten(rows, 2, (self.width // sum(self.head), sum(self.head)))
        layer.keys, layer.values = torch.split(heads.transpose(1, 2), list(self.head), dim=-1)


@dataclass(frozen=True, eq=False)
class State:
    """Tensor `number` of the state `name` is `layers[layer].field[key]`: [batch, numbers]."""

    name: str
    number: int
    layer: int
    field: str
    key: int | str
    shape: tuple[int, ...]
    like: Tensor

    def take(self, held: Watched, _start: int, _end: int) -> Tensor:
        state: Tensor | None = getattr(held.layers[self.layer], self.field)[self.key]
        if state is None:  # an older Mamba ignores a cache that is not given as `cache_params`
            raise Unsupported(f"layer {self.layer} did not use the cache that it was given")
        if state.shape[1:] != self.shape:
            raise Unsupported(f"the {self.field} of layer {self.layer} change their shape")
        return state.reshape(len(state), -1)

    def put(self, layer: Layer, state: Tensor, length: int) -> None:
        getattr(layer, self.field)[self.key] = state.to(self.like).view(len(state), *self.shape)
        if self.field == "conv_states":
            layer.cumulative_length_linear = torch.tensor(length, device=self.like.device)


Part = Rows | State
Contents = dict[Part, Tensor]
"""What one request keeps of each part, with no batch dimension."""
