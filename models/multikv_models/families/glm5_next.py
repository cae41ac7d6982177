"""GLM-5.3-Flash: delta states, and latent attention over the rows that a pooling indexer picks."""

from math import lcm

from multikv_models.families.config import Config
from multikv_models.families.declared import Declared, Layer, Row
from multikv_models.families.latents import (
    INDEXER,
    borrow_indexer,
    indexer_owners,
    indexer_row,
    latent_row,
    sparse_row,
)
from multikv_models.families.states import (
    fit_states,
    kimi_delta,
    recurrent_layers,
)
from multikv_models.families.strides import align_strides

_ATTENTION, _STATES, _INDEXERS = range(3)

# The fewest pooled rows that the indexer's kernel takes as a page.
_INDEXER_PAGE_ROWS, _SM120_PAGE_ROWS = 32, 64


def declare(config: Config, declared: Declared) -> None:
    drafts = declared.draft_layers(config, "num_nextn_predict_layers", False)
    layers = declared.layers(recurrent_layers(config)) + drafts
    (_vllm if declared.serving.engine == "vllm" else _vllm_cpp)(config, declared, layers)


def _vllm(config: Config, declared: Declared, layers: list[tuple[Layer, bool]]) -> None:
    """An indexer keeps pooled rows, and a ring of the keys and gates that are not pooled yet.

    vLLM gives every attention layer an indexer, whatever `indexer_types` says.
    """
    serving = declared.serving
    pool = config.number("index_kpool", least=2)
    rows = _SM120_PAGE_ROWS if serving.gpu.generation == 12 else _INDEXER_PAGE_ROWS
    block = lcm(serving.block(multiple_of=64), pool * rows)
    latent, ring = sparse_row(config, declared), pool
    while ring < pool + serving.draft_tokens:
        ring *= 2
    for layer, recurrent in layers:
        if recurrent:
            declared.state(layer, "self_attn", kimi_delta(config, serving), block_tokens=block)
            continue
        row = indexer_row(config, serving)
        declared.latent(layer, INDEXER, row, block_tokens=block, tokens_per_row=pool)
        declared.kv(
            layer,
            "self_attn.indexer.tail_cache",
            1,
            config.number("index_head_dim"),
            block_tokens=ring,
            dtype="float32" if serving.exact else "bfloat16",
            keep="ring",
            replicated=True,
        )
        declared.latent(layer, "self_attn.attn", latent, block_tokens=block)
    declared.layout = "block"
    fit_states(declared, block, "glm_delta")
    align_strides(declared, INDEXER, pool * _SM120_PAGE_ROWS)
    _align_latents(declared, packed=latent.packed_bytes is not None)


def _align_latents(declared: Declared, *, packed: bool) -> None:
    """FlashInfer's kernels for Blackwell read pages, as FlashMLA's does of packed rows."""
    serving, role = declared.serving, "self_attn.attn"
    if serving.gpu.generation == 12:
        align_strides(declared, role, 64, split=False)
    elif serving.gpu.generation == 10 and serving.fp8 and not packed:
        align_strides(declared, role, 32, split=False)
    elif serving.gpu.generation != 10 and packed:
        align_strides(declared, role, 64)
    else:
        align_strides(declared, role, 1, split=False)


def _vllm_cpp(config: Config, declared: Declared, layers: list[tuple[Layer, bool]]) -> None:
    """An indexer keeps every raw row: a key, its pooling gates, and a mark that it is written."""
    serving = declared.serving
    block = serving.block(64)
    raw = Row(2 * config.number("index_head_dim") + 1, serving.model_dtype)
    owns, owner = indexer_owners(config), None
    for layer, recurrent in layers:
        if recurrent:
            tensors = kimi_delta(config, serving)
            declared.state(layer, "linear_attn", tensors, block_tokens=block, group=_STATES)
            continue
        row = latent_row(config, serving)
        declared.latent(layer, "self_attn.attn", row, block_tokens=block, group=_ATTENTION)
        if layer.draft or owns[layer.number]:
            declared.latent(layer, INDEXER, raw, block_tokens=block, group=_INDEXERS)
            owner = layer
        else:
            borrow_indexer(config, declared, layer, owner)
