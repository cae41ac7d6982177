"""The rows of latent attention, and of the indexers that pick which rows it reads."""

from multikv_models.families.config import Config
from multikv_models.families.declared import Declared, Layer, Row
from multikv_models.families.serving import Serving

INDEXER = "self_attn.indexer.k_cache"

_VALUES_PER_SCALE = 128


def latent_row(config: Config, serving: Serving) -> Row:
    """The compressed keys and values, then the rotary part of the key. No GPU splits it."""
    return Row(config.number("kv_lora_rank") + config.count("qk_rope_head_dim"), serving.kv_dtype)


def scaled_fp8_bytes(values: int) -> int:
    """The size of fp8 values that carry a float32 scale for each whole run of 128.

    >>> scaled_fp8_bytes(128)
    132
    """
    return values + 4 * (values // _VALUES_PER_SCALE)


def indexer_row(config: Config, serving: Serving) -> Row:
    """An indexer's key, which is scaled fp8 under any KV dtype but float32."""
    dim = config.number("index_head_dim")
    return Row(dim, "float32") if serving.exact else Row(scaled_fp8_bytes(dim), "uint8")


def indexer_owners(config: Config) -> list[bool]:
    """For each layer, whether it runs an indexer, or else reuses the last one's choice."""
    key = config.first("indexer_types", "index_topk_pattern")
    if key in config:
        return config.layer_choices(key, {"full": True, "F": True, "shared": False, "S": False})
    every, offset = config.number("index_topk_freq", 1), config.count("index_skip_topk_offset", 2)
    return [max(layer - offset + 1, 0) % every == 0 for layer in range(config.layers)]


def borrow_indexer(config: Config, declared: Declared, layer: Layer, owner: Layer | None) -> None:
    if owner is None:
        key = config.first("indexer_types", "index_topk_pattern", "index_skip_topk_offset")
        raise config.error(key, f"layer {layer.number} shares an indexer, and none comes before it")
    declared.borrow(layer, INDEXER, owner)
