"""vLLM's KV dtypes that pack a row with its scales, and the one that a checkpoint asks for."""

from collections.abc import Callable

from multikv_models.families.config import Config
from multikv_reference.sizes import ceil_div, round_up


def _nvfp4(key: int, value: int) -> int:
    """Four bits for each number, and an fp8 scale for every 16."""
    return sum(dim // 2 + dim // 16 for dim in (key, value))


def _per_token_head(bits: int) -> Callable[[int, int], int]:
    """The key and the value each have one float32 scale."""
    return lambda key, value: key * bits // 8 + value * bits // 8 + 8


def _turboquant(key_bits: int, value_bits: int) -> Callable[[int, int], int]:
    """A rotated key has a float16 norm, and a value a float16 scale and zero point."""
    extra = 4 if key_bits == 8 else 6
    return lambda key, _: round_up(
        ceil_div(key * key_bits, 8) + ceil_div(key * value_bits, 8) + extra, 2
    )


HEAD_BYTES: dict[str, Callable[[int, int], int]] = {
    "nvfp4": _nvfp4,
    "nvfp4_4over6": _nvfp4,
    "int4_per_token_head": _per_token_head(4),
    "int8_per_token_head": _per_token_head(8),
    "fp8_per_token_head": _per_token_head(8),
    "turboquant_k8v4": _turboquant(8, 4),
    "turboquant_4bit_nc": _turboquant(4, 4),
    "turboquant_k3v4_nc": _turboquant(3, 4),
    "turboquant_3bit_nc": _turboquant(3, 3),
}
"""One head's row, from the lengths of its key and its value."""

LATENT_BYTES = {"fp8_ds_mla": 656, "nvfp4_ds_mla": 352}
"""The row of sparse latent attention."""

UNMODELLED = (
    *("fp8_inc", "mxfp4_mla", "ultraquant_4bit"),
    *("octave_k3v4", "octave_k3v3", "octave_k3v3_compact"),
)


def checkpoint_kv_dtype(config: Config, *, latent: bool) -> str | None:
    """vLLM's name for what a quantized checkpoint asks for. It ignores any but fp8 and nvfp4."""
    outer = config.section(config.first("quantization_config", "compression_config"))
    if latent and outer.text("quant_method", "") == "compressed-tensors":
        return None
    for key in ("kv_cache_scheme", "kv_cache_quant_algo"):
        for holder in (outer.section("quantization"), outer):
            if not holder.fields.get(key):
                continue
            if isinstance(holder.fields[key], str):
                return {"fp8": "fp8", "nvfp4": "nvfp4"}.get(holder.text(key).lower())
            scheme = holder.section(key)
            floats = {8: "fp8", 4: "nvfp4"} if scheme.text("type") == "float" else {}
            return floats.get(scheme.number("num_bits"))
    return None
