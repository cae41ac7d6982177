"""DeepSeek-V4: a window in every layer and, in most, compressed rows that reach further back.

A sparse layer compresses a little, over runs that overlap, and has an indexer. A heavy layer
compresses a lot. Each compressor keeps the raw rows that it still needs in a window of its own.
"""

from typing import Literal

from multikv_models.families.config import Config
from multikv_models.families.declared import Declared, Layer, Row
from multikv_models.families.latents import indexer_row
from multikv_models.families.strides import align_strides

_Kind = Literal["window", "sparse", "heavy"]
_KINDS: dict[str, _Kind] = {
    "sliding_attention": "window",
    "compressed_sparse_attention": "sparse",
    "heavily_compressed_attention": "heavy",
}
_KIND_OF_RATIO: dict[int, _Kind] = {0: "window", 1: "window", 4: "sparse", 128: "heavy"}

_SPARSE, _HEAVY, _INDEXERS, _WINDOWS, _SPARSE_RAW, _INDEXER_RAW, _HEAVY_RAW = range(7)

_BLOCK_TOKENS, _WINDOW_BLOCK_TOKENS = 256, 64
_PACKED_DIM, _PACKED_ROW_BYTES, _PACKED_PAGE_ALIGN = 512, 584, 576
_PLAIN_PAGE_ALIGN = 512


def declare(config: Config, declared: Declared) -> None:
    serving = declared.serving
    block = serving.block(_BLOCK_TOKENS, multiple_of=_BLOCK_TOKENS)
    row, align = attention_row(config, declared)
    declared.layout = "block"
    rates = config.section("compress_rates")
    sparse = rates.number("compressed_sparse_attention", 4, most=block)
    heavy = rates.number("heavily_compressed_attention", 128, most=block)

    def compressed(layer: Layer, role: str, row: Row, ratio: int, group: int) -> None:
        declared.latent(
            layer,
            role,
            row,
            block_tokens=block,
            tokens_per_row=ratio,
            page_align=align,
            group=group,
        )

    def window(layer: Layer, role: str, row: Row, span: int, block: int, group: int) -> None:
        declared.latent(
            layer, role, row, block_tokens=block, window=span, page_align=align, group=group
        )

    def indexer(layer: Layer) -> None:
        compressed(layer, "attn.indexer.k_cache", indexer_row(config, serving), sparse, _INDEXERS)
        raw = Row(4 * config.number("index_head_dim"), "float32")
        window(layer, "attn.indexer.compressor.state_cache", raw, 2 * sparse, 4, _INDEXER_RAW)

    span, raw_role = config.number("sliding_window"), "attn.compressor.state_cache"
    drafts = declared.draft_layers(config, "num_nextn_predict_layers", _KIND_OF_RATIO[0])
    for layer, kind in declared.layers(_kinds(config)) + drafts:
        if kind == "sparse" and serving.engine == "vllm":
            indexer(layer)
        window(layer, "attn.swa_cache", row, span, _WINDOW_BLOCK_TOKENS, _WINDOWS)
        if kind == "heavy":
            compressed(layer, "attn", row, heavy, _HEAVY)
            window(layer, raw_role, Row(2 * row.dim, "float32"), heavy, 8, _HEAVY_RAW)
        elif kind == "sparse":
            compressed(layer, "attn", row, sparse, _SPARSE)
            window(layer, raw_role, Row(4 * row.dim, "float32"), 2 * sparse, 4, _SPARSE_RAW)
            if serving.engine == "vllm.cpp":
                indexer(layer)
    for role in ("attn", "attn.indexer.k_cache"):
        align_strides(declared, role, _BLOCK_TOKENS)


def attention_row(config: Config, declared: Declared) -> tuple[Row, int]:
    """The row of the attention caches, and the alignment of every page."""
    serving, dim = declared.serving, config.number("head_dim")
    if serving.kv_dtype_asked and not serving.fp8:
        declared.assumptions.append("plain rows; on an H100 vLLM runs this model in fp8 only")
        return Row(dim, serving.kv_dtype), 1 if serving.exact else _PLAIN_PAGE_ALIGN
    if dim != _PACKED_DIM:
        cause = f"must be {_PACKED_DIM} for the packed fp8 row; choose a wider KV dtype"
        raise config.error("head_dim", cause)
    declared.formats.add("fp8_ds_mla")
    declared.kv_dtype_note = f"fp8, packed with its scales into rows of {_PACKED_ROW_BYTES} bytes"
    return Row(dim, "uint8", _PACKED_ROW_BYTES), _PACKED_PAGE_ALIGN


def _kinds(config: Config) -> list[_Kind]:
    if config.first("layer_types", "compress_ratios") == "layer_types":
        return config.layer_choices("layer_types", _KINDS)
    return config.per_layer("compress_ratios", _kind_of_ratio)


def _kind_of_ratio(ratios: Config, place: str) -> _Kind:
    ratio = ratios.count(place)
    if ratio not in _KIND_OF_RATIO:
        raise ratios.error(place, f"must be 0, 4 or 128, not {ratio}")
    return _KIND_OF_RATIO[ratio]
