"""How a model is served: the engine, the GPUs, the dtypes and the draft tokens."""

from dataclasses import dataclass
from typing import Literal

from multikv_contract import BadInput, Dtype
from multikv_contract.errors import suggestion
from multikv_contract.fields import dtype_name
from multikv_models.families.config import Config

Engine = Literal["vllm", "vllm.cpp"]

VLLM_BLOCK_TOKENS = 64

_MODEL_DTYPES: tuple[Dtype, ...] = ("bfloat16", "float16", "float32")
_FP8_DTYPES: tuple[Dtype, ...] = ("float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True, kw_only=True)
class Serving:
    """What a declaration depends on besides the language model's config.

    `prefix` is what the engine puts before a layer's number to name it.
    """

    engine: Engine
    tp: int
    model_dtype: Dtype
    kv_dtype: Dtype
    kv_dtype_asked: bool
    draft_tokens: int
    block_tokens: int | None
    prefix: str

    @property
    def fp8(self) -> bool:
        return self.kv_dtype in _FP8_DTYPES

    @property
    def exact(self) -> bool:
        """Whether nothing is quantized, not even what the engine always quantizes."""
        return self.kv_dtype == "float32"

    def block(self, default: int = VLLM_BLOCK_TOKENS, *, multiple_of: int = 16) -> int:
        """The block size that was asked for, if the family's kernels take it."""
        if self.block_tokens and self.block_tokens % multiple_of:
            raise BadInput(f"must be a multiple of {multiple_of} for this model", "block_tokens")
        return self.block_tokens or default

    def share(self, config: Config, key: str) -> int:
        """One GPU's share of the heads that a field counts."""
        heads = config.number(key)
        if heads % self.tp:
            raise config.error(key, f"{heads} cannot be divided among {self.tp} GPUs (tp)")
        return heads // self.tp

    def kv_share(self, config: Config, key: str, heads: int | None = None) -> int:
        """One GPU's KV heads. With more GPUs than heads, each GPU keeps a copy of one.

        `heads` is for a count that follows from the field, and is not the field itself.
        """
        heads = heads or config.number(key)
        if heads % self.tp and self.tp % heads:
            cause = f"{heads} KV heads can be neither divided nor copied evenly among"
            raise config.error(key, f"{cause} {self.tp} GPUs (tp)")
        return max(heads // self.tp, 1)


def read_dtype(
    config: Config, key: str, default: Dtype, known: tuple[Dtype, ...] = _MODEL_DTYPES
) -> Dtype:
    """A dtype however it is spelt. `auto` is the default, as an absent field is."""
    word = config.text(key, "auto")
    name = dtype_name(word)
    if name == "auto":
        return default
    for dtype in known:
        if dtype == name:
            return dtype
    hint = suggestion(str(name), known) or f"; it can be auto, {', '.join(known)}"
    raise config.error(key, f"{word[:60]!r} is not understood{hint}")


def model_dtype(outer: Config, text: Config) -> Dtype:
    """The dtype that the model runs in. vLLM runs a float32 model in bfloat16."""
    holder = outer if "dtype" in outer or "torch_dtype" in outer else text
    dtype = read_dtype(holder, holder.first("dtype", "torch_dtype"), "bfloat16")
    return "bfloat16" if dtype == "float32" else dtype


def asked_kv_dtype(options: Config) -> Dtype | None:
    if dtype_name(options.text("kv_dtype", "auto")) == "auto":
        return None
    return read_dtype(options, "kv_dtype", "bfloat16", _MODEL_DTYPES + _FP8_DTYPES)


def checkpoint_kv_dtype(config: Config) -> Dtype | None:
    """The KV dtype that a quantized checkpoint asks for, if it asks."""
    quantization = config.section("quantization_config")
    if "quantization" in quantization:
        quantization = quantization.section("quantization")
    key = quantization.first("kv_cache_scheme", "kv_cache_quant_algo")
    if key not in quantization:
        return None
    if isinstance(quantization.fields[key], str):
        fp8 = quantization.text(key).lower() == "fp8"
    else:
        scheme = quantization.section(key)
        fp8 = (scheme.number("num_bits"), scheme.text("type")) == (8, "float")
    if not fp8:
        raise quantization.error(key, "is understood only when it is fp8; choose a KV dtype")
    return "float8_e4m3fn"
