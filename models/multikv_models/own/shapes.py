"""The shapes that a model caches at its full size, found without its weights.

The weights stay on the meta device. What is computed from them is zeros on the CPU, so that code
which looks at values, as a router or a mask does, still runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import DynamicCache
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED

from multikv_contract import Unsupported
from multikv_models.cache.anatomy import Anatomy, failing_as, quietly
from multikv_models.cache.parts import Layer, Rows, State
from multikv_models.own.model import miniature_anatomy, offline, on_meta, text_config

_MOST_NUMBERS = 2**25
# A scan pads its tokens to a whole chunk, whose size shapes no cache.
_SCAN_CHUNKS, _SCAN_TOKENS = ("chunk_size", "mamba_chunk_size"), 8


@dataclass(frozen=True)
class Shapes:
    """`config` is transformers' own. The miniature's `anatomy` says which parts a layer keeps."""

    config: Any
    anatomy: Anatomy
    layers: Sequence[Layer]

    def of_rows(self, rows: Rows) -> tuple[int, int, int, int | None]:
        """The heads, the widths of a key and a value, and the span."""
        layer = self.layers[rows.cache.layer]
        _, heads, _, key_dim = layer.keys.shape
        return heads, key_dim, layer.values.shape[3], rows.cache.span and layer.sliding_window

    def of_state(self, state: State) -> tuple[int, ...]:
        return tuple(getattr(self.layers[state.layer], state.field)[state.key].shape[1:])


def full_shapes(fields: Mapping[str, Any]) -> Shapes:
    """Raises `Unsupported`. The miniature has values, so it shows that the cache holds it all."""
    with quietly(), offline(), failing_as("transformers fails to run it"):
        config = text_config(fields)
        if config.model_type in MASKED and not getattr(config, "is_decoder", False):
            raise Unsupported("it is an encoder, which keeps no cache")
        for key in filter(vars(config).get, _SCAN_CHUNKS):
            setattr(config, key, _SCAN_TOKENS)
        anatomy = miniature_anatomy(config)
        model = on_meta(config, most_numbers=inf)
        held = DynamicCache(config=model.config)
        with torch.no_grad(), _WithoutWeights():  # type: ignore[no-untyped-call]
            model(torch.zeros(1, _SCAN_TOKENS, dtype=torch.long), cache=held, use_cache=True)
        return Shapes(config, anatomy, held.layers)


class _WithoutWeights(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(
        self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = dict(keywords or {})
        given = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor)]
        placed = "device" in keywords
        if given and not any(tensor.is_meta for tensor in given):
            return operator(*arguments, **keywords | ({"device": "cpu"} if placed else {}))
        if operator is torch.ops.aten._local_scalar_dense.default:
            return _zeros(given[0]).item()
        if operator._schema.is_mutable:
            return arguments[0]
        arguments, keywords = tree_map_only(Tensor, lambda t: t.to("meta"), (arguments, keywords))
        shaped = operator(*arguments, **keywords | ({"device": "meta"} if placed else {}))
        if not given and shaped.numel() <= _MOST_NUMBERS:
            return operator(*arguments, **keywords | {"device": "cpu"})
        return shaped if operator.is_view else tree_map_only(Tensor, _zeros, shaped)


def _zeros(like: Tensor) -> Tensor:
    if like.numel() > _MOST_NUMBERS:
        return like
    return torch.zeros(like.shape, dtype=like.dtype, device="cpu")
