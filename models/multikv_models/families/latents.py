"""The rows of latent attention, and of the indexers that pick which rows it reads."""

from multikv_models.families.config import Config
from multikv_models.families.declared import Declared, Layer, Row
from multikv_models.families.kv_formats import LATENT_BYTES
from multikv_models.families.serving import Serving

INDEXER = "self_attn.indexer.k_cache"

_VALUES_PER_SCALE = 128


def latent_row(config: Config, serving: Serving) -> Row:
    """The compressed keys and values, then the rotary part of the key. No GPU splits it."""
    return Row(config.number("kv_lora_rank") + config.count("qk_rope_head_dim"), serving.kv_dtype)


def sparse_row(config: Config, declared: Declared) -> Row:
    """A latent under an indexer. The GPU's sparse kernel decides whether fp8 is packed.

    Packed, it is scaled fp8 and then the rotary part in bfloat16.
    """
    serving, rotary = declared.serving, config.count("qk_rope_head_dim")
    row, gpu, release = latent_row(config, serving), serving.gpu, serving.release
    sm120 = gpu.generation == 12 and release.has("packed sparse rows on SM120")
    by_kernel = serving.fp8 and rotary > 0 and gpu.generation != 10
    if serving.kv_format in LATENT_BYTES:
        declared.formats.add(serving.kv_format)
    elif serving.exact or not (sm120 or by_kernel):
        return row
    size = scaled_fp8_bytes(config.number("kv_lora_rank")) + 2 * rotary
    if serving.kv_format == "nvfp4_ds_mla":
        size = LATENT_BYTES["nvfp4_ds_mla"]
    elif not rotary and sm120 and release.has("rows without rotary on SM120"):
        declared.unmodelled.append("vLLM fits the block and the states to rows of 656 bytes")
    elif not rotary:
        size = LATENT_BYTES["fp8_ds_mla"]
    declared.kv_dtype_note = f"{serving.kv_format or 'fp8_ds_mla'}: rows of {size} bytes"
    return Row(row.dim, "uint8", size)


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
