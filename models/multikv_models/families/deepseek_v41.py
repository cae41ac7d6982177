"""DeepSeek-V4.1: a window in every layer, and a few sources of rows that later layers read.

A source keeps a row and an indexer's key for each token or each pair. One that pairs tokens keeps
the open pair's raw rows in a ring.
"""

from multikv_models.families.config import Config
from multikv_models.families.declared import Declared, Layer
from multikv_models.families.deepseek_v4 import attention_row
from multikv_models.families.latents import indexer_row
from multikv_models.families.strides import align_strides

_BLOCK_TOKENS, _WINDOW_BLOCK_TOKENS, _LEAST_RING = 64, 32, 8
_ROWS, _INDEXER = "attn", "attn.indexer.k_cache"


def declare(config: Config, declared: Declared) -> None:
    serving = declared.serving
    block = serving.block(_BLOCK_TOKENS, multiple_of=_BLOCK_TOKENS)
    row, align = attention_row(config, declared)
    declared.layout = "block"
    if serving.gpu.generation != 9:
        declared.unmodelled.append("rows and blocks as on an H100; other GPUs' kernels have others")
    sources = set(config.each("kv_source_layer_ids", Config.count))
    indexed = set(config.each("index_source_layer_ids", Config.count))
    ratios = config.per_layer(
        "compress_ratios", lambda at, place: at.number(place, least=0, most=2)
    )
    ring = _LEAST_RING
    while ring < serving.draft_tokens + 2:
        ring *= 2
    source: Layer | None = None
    drafts = declared.draft_layers(config, "num_nextn_predict_layers", 0)
    for layer, ratio in declared.layers(ratios) + drafts:
        if ratio and layer.number in sources:
            source = layer
            rows = {_ROWS: row, _INDEXER: indexer_row(config, serving)}
            for role in rows if layer.number in indexed else [_ROWS]:
                declared.latent(
                    layer,
                    role,
                    rows[role],
                    block_tokens=block,
                    tokens_per_row=ratio,
                    page_align=align,
                )
        elif ratio and source:
            declared.borrow(layer, _ROWS, source)
            if {layer.number, source.number} <= indexed:
                declared.borrow(layer, _INDEXER, source)
        elif ratio:
            raise config.error("kv_source_layer_ids", f"has no layer for {layer.number} to read")
        declared.latent(
            layer,
            "attn.swa_cache",
            row,
            block_tokens=_WINDOW_BLOCK_TOKENS,
            window=config.number("sliding_window"),
            page_align=align,
        )
        if layer is source and ratio > 1:
            raw = "attn.compressor.state_cache"
            declared.kv(layer, raw, 1, row.dim, block_tokens=ring, dtype="float32", keep="ring")
    for role in (_ROWS, _INDEXER):
        align_strides(declared, role, _BLOCK_TOKENS)
