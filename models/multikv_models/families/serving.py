"""How a model is served: the engine, the GPUs, the dtypes and the draft tokens."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

from multikv_contract import BadInput, Dtype
from multikv_contract.errors import suggestion
from multikv_contract.fields import dtype_name
from multikv_models.families.config import Config
from multikv_models.families.gpus import H100, Gpu
from multikv_models.families.kv_formats import HEAD_BYTES, LATENT_BYTES, UNMODELLED
from multikv_models.families.release import Release
from multikv_reference.sizes import round_up

Engine = Literal["vllm", "vllm.cpp"]

_MODEL_DTYPES: tuple[Dtype, ...] = ("bfloat16", "float16", "float32")
_FP8_DTYPES: tuple[Dtype, ...] = ("float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True, kw_only=True)
class Serving:
    """What a declaration depends on besides the language model's config.

    `prefix` is what the engine puts before a layer's number to name it. `kv_format` is
    vLLM's name for a KV dtype that packs its rows. `history_dtype` and `state_dtype` are those
    asked for a convolution's history and a recurrent matrix.
    """

    engine: Engine
    tp: int
    model_dtype: Dtype
    kv_dtype: Dtype
    kv_format: str | None = None
    kv_dtype_asked: bool
    draft_tokens: int
    block_tokens: int | None
    prefix: str
    release: Release = field(default_factory=Release)
    gpu: Gpu = H100
    dcp: int = 1
    prefix_caching: bool | None = None
    separate_drafter: bool = False
    history_dtype: Dtype | None = None
    state_dtype: Dtype | None = None

    @property
    def own_drafter(self) -> bool:
        """Whether the model's own draft layers run."""
        return self.draft_tokens > 0 and not self.separate_drafter

    @property
    def caches_states(self) -> bool:
        """Whether prefix caching is on, if the model has recurrent states."""
        if self.prefix_caching is None:
            return self.release.has("prefix caching with states")
        return self.prefix_caching

    @property
    def fp8(self) -> bool:
        return self.kv_dtype in _FP8_DTYPES

    @property
    def exact(self) -> bool:
        """Whether nothing is quantized, not even what the engine always quantizes."""
        return self.kv_dtype == "float32"

    def block(self, default: int | None = None, *, multiple_of: int = 16) -> int:
        """The block size that was asked for, if the family's kernels take it."""
        if self.block_tokens and self.block_tokens % multiple_of:
            raise BadInput(f"must be a multiple of {multiple_of} for this model", "block_tokens")
        usual = 64 if self.release.has("blocks of 64") else 16
        return self.block_tokens or default or round_up(usual, multiple_of)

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
    config: Config,
    key: str,
    default: Dtype,
    known: tuple[Dtype, ...] = _MODEL_DTYPES,
    others: tuple[str, ...] = (),
) -> Dtype:
    """A dtype however it is spelt. `auto` is the default, as an absent field is.

    `others` are further names for an error to offer.
    """
    word = config.text(key, "auto")
    name = dtype_name(word)
    if name == "auto":
        return default
    for dtype in known:
        if dtype == name:
            return dtype
    names = (*known, *others)
    hint = suggestion(str(name), names) or f"; it can be auto, {', '.join(names)}"
    raise config.error(key, f"{word[:60]!r} is not understood{hint}")


def model_dtype(outer: Config, text: Config) -> Dtype:
    """The dtype that the model runs in. vLLM runs a float32 model in bfloat16."""
    holder = outer if "dtype" in outer or "torch_dtype" in outer else text
    dtype = read_dtype(holder, holder.first("dtype", "torch_dtype"), "bfloat16")
    return "bfloat16" if dtype == "float32" else dtype


class KvDtypeFields(TypedDict):
    kv_dtype: Dtype
    kv_format: str | None


def kv_dtype_fields(config: Config, key: str, default: Dtype) -> KvDtypeFields:
    """What a KV dtype's name means, as fields of `Serving`."""
    word = config.text(key, "auto").strip().lower()
    if word in UNMODELLED:
        raise config.error(key, f"{word} is not modelled")
    if word in HEAD_BYTES or word in LATENT_BYTES:
        return {"kv_dtype": "float8_e4m3fn", "kv_format": word}
    dtype = read_dtype(
        config, key, default, _MODEL_DTYPES + _FP8_DTYPES, (*HEAD_BYTES, *LATENT_BYTES)
    )
    return {"kv_dtype": dtype, "kv_format": None}
