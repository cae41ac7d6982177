"""What a model keeps between steps, found by running it on a few tokens."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from itertools import pairwise
from math import lcm, prod
from typing import Any, cast
from warnings import catch_warnings

import torch
from torch import Tensor
from transformers import cache_utils

from multikv_contract import (
    Cache,
    KvCache,
    LatentCache,
    PagedCache,
    StateCache,
    StateTensor,
    Topology,
    Unsupported,
)
from multikv_contract.fields import Dtype
from multikv_models.cache.parts import (
    STATE_FIELDS,
    Contents,
    Layer,
    Part,
    Rows,
    State,
    Watched,
    streams_of,
)

Model = Any  # a model of transformers

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_KEYWORDS = ("cache", "past_key_values", "cache_params")  # the last two are older releases'
_PROBE = (3, 5, 8, 13, 21, 34)


class Anatomy:
    """The parts of a model's cache. Raises `Unsupported`, with the cause, if it has others.

    Without `chunks`, a chunk is kept as a window, because padding moves a chunk's borders.
    """

    def __init__(self, model: Model, *, chunks: bool) -> None:
        self._model = model
        self._config = model.config.get_text_config(decoder=True)
        parameters = inspect.signature(model.forward).parameters
        self._takes_positions = "position_ids" in parameters
        self._keyword = next((word for word in _KEYWORDS if word in parameters), "cache")
        if model.config.is_encoder_decoder:
            raise Unsupported("it is an encoder and a decoder, and only decoders are served")
        if not getattr(model, "_supports_default_dynamic_cache", lambda: True)():
            raise Unsupported("it has a cache class of its own")
        with failing_as("transformers fails to run it with a cache"):
            held = Watched(model.config)
            self.empty_layers = _copies(held.layers)
            kinds = cache_utils.get_layer_types_and_kwargs(self._config)[0] if chunks else []
            self._chunked = {n for n, kind in enumerate(kinds) if kind == "chunked_attention"}
            own = self.run(_PROBE[:-1], held)
            self.rows = list(self._find_rows(held))
            self.states = list(_find_states(held))
            if not self.rows and not self.states:
                raise Unsupported("it keeps nothing in a transformers cache")
            self._layers = _emptied(held.layers)
            own = torch.cat([own, self.run(_PROBE[-1:], held, len(_PROBE) - 1)])
            carried = self.carried(_PROBE, [len(_PROBE) - 1, len(_PROBE)])
        noise = max(2e-5, 4 * torch.finfo(model.dtype).eps) * float(own.abs().max())
        if not torch.allclose(carried, own, rtol=0, atol=noise, equal_nan=True):
            raise Unsupported("it keeps part of a request's state outside its cache")

    def topology(self, name: str, block_tokens: Sequence[int]) -> Topology:
        """Caches of one shape and retention are a group. Groups take the block sizes in turn."""
        tensors: dict[tuple[str, int], list[StateTensor]] = {}
        for state in self.states:  # `taps` keeps any numbers, as a history of one token
            tensor = StateTensor(shape=(prod(state.shape), 1), dtype=_dtype(state.like))
            tensors.setdefault((state.name, state.layer), []).append(tensor)
        caches: list[Cache] = [rows.cache for rows in self.rows]
        for (state_name, layer), kept in tensors.items():
            caches.append(
                StateCache(name=state_name, layer=layer, tensors=tuple(kept), block_tokens=1)
            )
        groups: dict[Cache, list[str]] = {}
        sized = []
        for cache in sorted(caches, key=lambda cache: cache.layer):
            alike = replace(cache, name="any", layer=0)
            groups.setdefault(alike, []).append(cache.name)
            tokens = block_tokens[list(groups).index(alike) % len(block_tokens)]
            sized.append(replace(cache, block_tokens=lcm(tokens, cache.block_tokens)))
        published = tuple(map(tuple, groups.values()))
        return Topology(name=name, caches=tuple(sized), groups=published, borrows=self._borrows())

    def restore(self, held: Watched, batch: Sequence[Contents], length: int) -> None:
        """Makes `held` the cache of requests that have `length` tokens."""
        held.layers = _copies(self._layers if length else self.empty_layers)
        held._added.clear()
        for part in self.parts if length else ():
            layer = part.cache.layer if isinstance(part, Rows) else part.layer
            part.put(held.layers[layer], torch.stack([kept[part] for kept in batch]), length)

    def extract(self, held: Watched, start: int, end: int) -> list[Contents]:
        """For each request, its new rows and its states after a pass over these positions."""
        taken = {part: part.take(held, start, end).detach() for part in self.parts}
        for layer in held._added:
            raise Unsupported(f"layer {layer} caches something other than the text's tokens")
        return [dict(zip(taken, own, strict=True)) for own in zip(*taken.values(), strict=True)]

    def advance(
        self, kept: Contents, start: int, tokens: Sequence[int]
    ) -> tuple[Tensor, Contents, Contents]:
        """Continues one request. Returns its logits, what it added, and what it now keeps."""
        held, end = Watched(self._model.config), start + len(tokens)
        self.restore(held, [kept], start)
        logits = self.run(tokens, held, start)
        (added,) = self.extract(held, start, end)
        after = dict(added)
        for rows in self.rows:
            every = torch.cat([kept[rows].to(rows.like), added[rows]]) if start else added[rows]
            after[rows] = every[len(every) - rows.kept(end) :]
        return logits, added, after

    def carried(self, tokens: Sequence[int], ends: Sequence[int]) -> Tensor:
        """The logits that a faultless store would give in steps with these ends.

        Another request runs before the last step, and disturbs what the model keeps in itself.
        """
        kept: Contents = {}
        logits = []
        for start, end in pairwise([0, *ends]):
            if end == ends[-1]:
                self.advance({}, 0, _PROBE[::-2])
            own, _, kept = self.advance(kept, start, tokens[start:end])
            logits.append(own)
        return torch.cat(logits)

    def run(self, tokens: Sequence[int], held: cache_utils.Cache | None, start: int = 0) -> Tensor:
        """The logits of one sequence: [tokens, vocabulary]. A model with no head gives states."""
        ids = torch.tensor([tokens], device=self._model.device)
        inputs: dict[str, Any] = {} if held is None else {self._keyword: held}
        if self._takes_positions:  # `generate` gives them, so some models never count their own
            inputs["position_ids"] = start + torch.arange(len(tokens), device=ids.device)[None]
        with quietly(), torch.no_grad(), _evaluating(self._model):
            output = self._model(ids, use_cache=held is not None, return_dict=True, **inputs)
        logits: Tensor = output["logits" if "logits" in output else "last_hidden_state"]
        return logits[0].float()

    @property
    def parts(self) -> list[Part]:
        return [*self.rows, *self.states]

    def _find_rows(self, held: Watched) -> Iterator[Rows]:
        for number, layer in enumerate(cast(list[Layer], held.layers)):
            if type(layer).__module__ != cache_utils.__name__:
                raise Unsupported(f"layer {number} has a cache class of its own")
            if getattr(layer, "keys", None) is not None:
                yield self._keys_and_values(number, layer)
            for stream, rows in streams_of(layer).items():
                run, like, width = held._runs.get((number, stream), 1), _like(rows), rows.shape[-1]
                cache = LatentCache(
                    name=f"layers.{number}.{stream}",
                    layer=number,
                    dim=width,
                    dtype=_dtype(like),
                    tokens_per_row=run,
                    block_tokens=run,
                )
                yield Rows(cache, like, width, stream)

    def _keys_and_values(self, number: int, layer: Layer) -> Rows:
        keys, values = layer.keys, layer.values
        if keys.dim() != 4 or keys.shape[:3] != values.shape[:3] or keys.dtype != values.dtype:
            raise Unsupported(f"the keys and values of layer {number} do not pair up")
        heads, head = keys.shape[1], (keys.shape[3], values.shape[3])
        fields: dict[str, Any] = {"name": f"layers.{number}.attention", "layer": number}
        fields |= {"dtype": _dtype(_like(keys)), "block_tokens": 1}
        if layer.is_sliding:
            is_chunk = number in self._chunked
            fields |= {"keep": "chunk" if is_chunk else "window", "span": layer.sliding_window}
        cache: PagedCache
        if 0 in head or (heads == 1 and "kv_lora_rank" in vars(self._config)):
            cache = LatentCache(dim=heads * sum(head), **fields)
        else:
            cache = KvCache(heads=heads, key_dim=head[0], value_dim=head[1], **fields)
        return Rows(cache, _like(keys), heads * sum(head), head=head)

    def _borrows(self) -> dict[str, str]:
        """A layer that shares keys and values reads the last owner of its own kind."""
        modes = getattr(self._config, "kv_sharing_modes", None) or ()
        if not modes and (shared := getattr(self._config, "num_kv_shared_layers", 0)):
            modes = ["own"] * (self._config.num_hidden_layers - shared) + ["reuse"] * shared
        kinds = getattr(self._config, "layer_types", None) or [None] * len(modes)
        owners = [rows.cache for rows in self.rows if rows.stream is None]
        return {
            f"layers.{number}.attention": owner.name
            for number, mode in enumerate(modes)
            for owner in owners
            if mode == "reuse" and owner.layer < number and kinds[owner.layer] == kinds[number]
        }


@contextmanager
def quietly() -> Iterator[None]:
    """transformers would advise faster kernels, and warn of sizes that we chose."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextmanager
def failing_as(cause: str) -> Iterator[None]:
    """Makes a refusal of whatever transformers raises."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        said = " ".join(str(error).split())[:300]
        raise Unsupported(f"{cause}: {type(error).__name__}: {said}") from error


@contextmanager
def _evaluating(model: Model) -> Iterator[None]:
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _find_states(held: Watched) -> Iterator[State]:
    for number, layer in enumerate(held.layers):
        found = [
            (field, key, state)
            for field in STATE_FIELDS
            for key, state in getattr(layer, field, {}).items()
            if state is not None
        ]
        for place, (field, key, state) in enumerate(found):
            like = _like(state, torch.int64, torch.int32)
            yield State(f"layers.{number}.state", place, number, field, key, state.shape[1:], like)


def _like(tensor: Tensor, *other_dtypes: torch.dtype) -> Tensor:
    if tensor.dtype not in (*_FLOATS, *other_dtypes):
        raise Unsupported(f"it caches {tensor.dtype}, which a store cannot give back exactly")
    return tensor.new_empty(0)


def _dtype(like: Tensor) -> Dtype:
    return cast(Dtype, str(like.dtype).removeprefix("torch."))


def _copies(layers: Sequence[Layer]) -> list[Layer]:
    """Layers that can change without changing these, which hold only counters and flags."""
    copies = [copy(layer) for layer in layers]
    for layer in copies:
        for field, value in vars(layer).items():
            if isinstance(value, dict | Tensor):
                setattr(layer, field, value.clone() if isinstance(value, Tensor) else copy(value))
    return copies


def _emptied(layers: Sequence[Layer]) -> list[Layer]:
    """Layers in use, without their parts."""
    copies = _copies(layers)
    for layer in copies:
        layer.keys = layer.values = layer.indexer_keys = None
        for field in {*STATE_FIELDS, "compressed_states"} & vars(layer).keys():
            setattr(layer, field, dict.fromkeys(getattr(layer, field)))
    return copies
