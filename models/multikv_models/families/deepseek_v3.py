"""Latent attention in every layer: DeepSeek-V3 and Kimi-K2; with indexers, V3.2 and GLM-5."""

from multikv_models.families.config import Config
from multikv_models.families.declared import Declared
from multikv_models.families.latents import (
    INDEXER,
    borrow_indexer,
    indexer_owners,
    indexer_row,
    latent_row,
    sparse_row,
)


def declare(config: Config, declared: Declared) -> None:
    serving = declared.serving
    row = latent_row(config, serving)
    drafts = declared.draft_layers(config, "num_nextn_predict_layers", None)
    for layer, _ in declared.layers([None] * config.layers) + drafts:
        declared.latent(layer, "self_attn.attn", row, block_tokens=serving.block())


def declare_indexed(config: Config, declared: Declared) -> None:
    serving = declared.serving
    block = serving.block(multiple_of=64)
    row = sparse_row(config, declared)
    drafts = declared.draft_layers(config, "num_nextn_predict_layers", True)
    owner = None
    for layer, owns in declared.layers(indexer_owners(config)) + drafts:
        if owns:
            declared.latent(layer, INDEXER, indexer_row(config, serving), block_tokens=block)
            owner = layer
        else:
            borrow_indexer(config, declared, layer, owner)
        declared.latent(layer, "self_attn.attn", row, block_tokens=block)
