"""The caches of a `model_type` that no family lists, from what transformers' own model keeps.

Importing this imports torch. The shapes are the model's; how vLLM lays them out is assumed to be
as in the families that are listed.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import transformers

from multikv_contract import KvCache, StateTensor, Unsupported
from multikv_contract.errors import suggestion
from multikv_models.cache.parts import Rows, State
from multikv_models.families import FAMILIES, Family
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared, Layer, Row
from multikv_models.families.serving import Serving
from multikv_models.families.states import Kernel, fit_states, history
from multikv_models.own.config import as_data
from multikv_models.own.shapes import Shapes, full_shapes

_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_LENGTH_IF_UNSTATED = 2048
_ROLE = "self_attn.attn"


def unlisted_family(fields: Mapping[str, Any], text: Config) -> tuple[Config, Family]:
    """The language model's config with its sizes under their usual names, and its family."""
    model_type = text.text("model_type")
    try:
        shapes = full_shapes(as_data(fields))
        _check_parts(shapes)
    except Unsupported as refusal:
        cause = f"the caches of {model_type[:60]!r} are not known: {refusal}"
        typo = "" if model_type in transformers.CONFIG_MAPPING else suggestion(model_type, FAMILIES)
        raise text.error(
            "model_type", cause + (typo or "; describe them in a topology file")
        ) from None
    config = shapes.config
    lengths = [length for key in _LENGTHS if (length := getattr(config, key, None)) and length > 0]
    heads = config.attribute_map.get("num_attention_heads", "num_attention_heads")
    usual = {
        "num_hidden_layers": len(shapes.layers),
        "num_attention_heads": config.to_dict().get(heads) or 1,
        "max_position_embeddings": min(lengths, default=_LENGTH_IF_UNSTATED),
    }
    return Config({**text.fields, **usual}, text.path), partial(_declare, shapes)


def _check_parts(shapes: Shapes) -> None:
    for rows in shapes.anatomy.rows:
        if rows.stream is not None:
            cause = f"layer {rows.cache.layer} keeps {rows.stream} rows"
            raise Unsupported(f"{cause}, whose format is each engine's own choice")
    for state in shapes.anatomy.states:
        convolution = state.field == "conv_states" and len(state.shape) == 2
        if not (convolution or state.field == "recurrent_states"):
            raise Unsupported(f"layer {state.layer} keeps a state of an unusual kind")


def _declare(shapes: Shapes, config: Config, declared: Declared) -> None:
    serving, anatomy = declared.serving, shapes.anatomy
    for layer, _ in declared.layers([None] * config.layers):
        for rows in anatomy.rows:
            if rows.cache.layer == layer.number:
                _paged(shapes, config, declared, layer, rows)
        if states := [state for state in anatomy.states if state.layer == layer.number]:
            tensors = [_tensor(shapes, config, serving, state) for state in states]
            declared.state(layer, "mixer", tensors, block_tokens=serving.block())
    fit_states(declared, serving.block(), _kernel(shapes))
    declared.listed = False
    declared.assumptions.append(
        f"{config.text('model_type')[:60]!r} is not a listed family: its caches are those that "
        f"transformers {transformers.__version__} fills when it runs the model without weights"
    )
    declared.unmodelled += _doubts(shapes, serving)


def _doubts(shapes: Shapes, serving: Serving) -> Iterator[str]:
    yield "the caches are transformers'; vLLM may declare others, or not run this model"
    if any(not isinstance(rows.cache, KvCache) for rows in shapes.anatomy.rows):
        yield "vLLM keeps latents only for some types; for others it keeps every head, far larger"
    if shapes.anatomy.states:
        yield "states in the model's dtype, with prefix caching; vLLM may choose otherwise"
    if serving.own_drafter:
        yield "the model's own draft layers, if it has any, are not counted"


def _paged(shapes: Shapes, config: Config, declared: Declared, layer: Layer, rows: Rows) -> None:
    serving, keep, block = declared.serving, rows.cache.keep, declared.serving.block()
    heads, key_dim, value_dim, span = shapes.of_rows(rows)
    if isinstance(rows.cache, KvCache):
        heads = serving.kv_share(config, "num_key_value_heads", heads)
        declared.kv(
            layer, _ROLE, heads, key_dim, value_dim, block_tokens=block, keep=keep, span=span
        )
    else:
        row = Row(heads * (key_dim + value_dim), serving.kv_dtype)
        declared.latent(layer, _ROLE, row, block_tokens=block, window=span)


def _tensor(shapes: Shapes, config: Config, serving: Serving, state: State) -> StateTensor:
    """GPUs divide the channels or heads. transformers also keeps a convolution's newest input."""
    first, *rest = shapes.of_state(state)
    if first % serving.tp:
        cause = f"a state of {first} channels or heads cannot be divided among {serving.tp} GPUs"
        raise config.error("model_type", f"{cause} (tp)")
    if state.field == "conv_states":
        return history(serving, first // serving.tp, max(rest[0] - 1, 1))
    dtype = serving.state_dtype or serving.history_dtype or serving.model_dtype
    return StateTensor(shape=(first // serving.tp, *rest), dtype=dtype)


def _kernel(shapes: Shapes) -> Kernel | None:
    """Which of vLLM's kernels such states would have. Mamba1's have no heads."""
    matrices = [state for state in shapes.anatomy.states if state.field == "recurrent_states"]
    if not matrices:
        return "short_conv"
    if any(len(state.shape) < 3 for state in matrices):
        return None
    return "gated_delta" if hasattr(shapes.config, "linear_key_head_dim") else "mamba2"
