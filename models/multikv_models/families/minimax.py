"""MiniMax-M2 and M3: keys and values; M3's sparse layers also keep an indexer's key."""

from multikv_models.families.attention import kv_heads
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared, Row

_SPARSE = {"full_attention": False, "indexed_attention": True, "minimax_m3_sparse": True}

# The sparse kernels take a page for a block that the indexer picks.
_SPARSE_BLOCK_TOKENS = 128


def declare(config: Config, declared: Declared) -> None:
    serving, older = declared.serving, config.section("sparse_attention_config")
    if "layer_types" in config:
        kinds = config.layer_choices("layer_types", _SPARSE)
    elif "sparse_attention_freq" in older:
        kinds = older.each("sparse_attention_freq", Config.flag)[: config.layers]
        if len(kinds) < config.layers:
            cause = f"has {len(kinds)} entries for {config.layers} layers"
            raise older.error("sparse_attention_freq", cause)
    else:
        kinds = [False] * config.layers
    layers, block = declared.layers(kinds), serving.block()
    if any(kinds):
        block = serving.block(multiple_of=_SPARSE_BLOCK_TOKENS)
        drafts = config.number("num_mtp_modules", 1, least=0, most=config.layers)
        layers += declared.mtp_layers([True] * drafts, len(kinds), "model.layers")
    heads, dim = kv_heads(config, serving), config.number("head_dim")
    for layer, sparse in layers:
        if sparse:
            holder, key = (config, "index_head_dim")
            if "sparse_index_dim" in older:
                holder, key = older, "sparse_index_dim"
            row = Row(holder.number(key), "float32" if serving.exact else "bfloat16")
            declared.latent(layer, "self_attn.attn.index_cache", row, block_tokens=block)
        declared.kv(layer, "self_attn.attn", heads, dim, block_tokens=block)
