"""From a model's `config.json` to the caches that an engine declares for it.

docs/models.md lists the families and what is assumed of each. No code of the model's is run.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from multikv_contract import BadInput, Cache, StateCache, Topology
from multikv_contract.limits import (
    MAX_CACHES,
    MAX_CONFIG_PAGE_BYTES,
    MAX_DRAFT_TOKENS,
    MAX_LAYERS,
    MAX_TOKENS,
)
from multikv_models.families import FAMILIES, Family, gemma4
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared
from multikv_models.families.serving import (
    Engine,
    Serving,
    asked_kv_dtype,
    checkpoint_kv_dtype,
    model_dtype,
)
from multikv_reference.sizes import page_bytes

_ENGINES: dict[str, Engine] = {"vllm": "vllm", "vllm.cpp": "vllm.cpp"}

# Under these kinds of rotary scaling, `max_position_embeddings` is the length before scaling.
_STRETCHING_ROPES = ("linear", "dynamic")


@dataclass(frozen=True)
class Declaration:
    """A topology, and what a plan of it needs to know about the model.

    `max_len` is the model's own limit, and `checkpoint_blocks` applies with prefix caching.
    """

    topology: Topology
    max_len: int
    checkpoint_blocks: int
    assumptions: tuple[str, ...]


def declare(
    config: Mapping[str, object],
    name: str,
    *,
    engine: Engine = "vllm",
    tp: int = 1,
    kv_dtype: str | None = None,
    draft_tokens: int = 0,
    block_tokens: int | None = None,
) -> Declaration:
    """The caches that one of `tp` GPUs keeps for the model. Raises `BadInput`.

    >>> config = {
    ...     "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 4096,
    ...     "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192,
    ... }
    >>> cache = declare(config, "small", tp=2, kv_dtype="fp8").topology.caches[1]
    >>> cache.name, cache.heads, cache.key_dim, cache.dtype
    ('model.layers.1.self_attn.attn', 4, 128, 'float8_e4m3fn')
    """
    options = {
        "engine": engine,
        "tp": tp,
        "kv_dtype": kv_dtype,
        "draft_tokens": draft_tokens,
        "block_tokens": block_tokens,
    }
    if not isinstance(config, Mapping):
        raise BadInput("must be a JSON object")
    outer = Config(config)
    text = outer.section("text_config") if "text_config" in outer else outer
    family = _family(text)
    text.number("num_hidden_layers", 1, most=MAX_LAYERS)  # even where a pattern gives the layers
    serving, dtype_reason = _serving(Config(options), outer, text)
    serving.share(text, "num_attention_heads")
    declared = Declared(serving)
    family(text, declared)
    _check_limits(declared.caches)
    topology = Topology(
        name=name,
        caches=tuple(declared.caches),
        groups=declared.published_groups() if serving.engine == "vllm.cpp" else None,
        borrows=declared.borrows,
    )
    checkpoint_blocks = declared.checkpoint_blocks if serving.engine == "vllm" else 0
    assumptions = _assumptions(declared, dtype_reason, checkpoint_blocks)
    return Declaration(topology, _max_len(text), checkpoint_blocks, tuple(assumptions))


def _family(config: Config) -> Family:
    model_type = config.text("model_type")
    if model_type not in FAMILIES:
        cause = f"the caches of {model_type[:60]!r} are not known; describe them in a topology file"
        raise config.error("model_type", cause)
    family = FAMILIES[model_type]
    if config.section("per_layer_config").fields and family is not gemma4.declare:
        raise config.error("per_layer_config", f"is not understood for {model_type}")
    return family


def _serving(options: Config, outer: Config, text: Config) -> tuple[Serving, str]:
    """The options, checked, and where the KV dtype came from."""
    engine = options.choice("engine", _ENGINES)
    asked = asked_kv_dtype(options)
    quantized = None if asked else checkpoint_kv_dtype(outer) or checkpoint_kv_dtype(text)
    dtype = "float32" if asked == "float32" else model_dtype(outer, text)
    wrapped = engine == "vllm" and text is not outer
    serving = Serving(
        engine=engine,
        tp=options.number("tp"),
        model_dtype=dtype,
        kv_dtype=asked or quantized or dtype,
        kv_dtype_asked=asked is not None,
        draft_tokens=options.number("draft_tokens", least=0, most=MAX_DRAFT_TOKENS),
        block_tokens=options.number("block_tokens") if "block_tokens" in options else None,
        prefix="language_model.model.layers" if wrapped else "model.layers",
    )
    return serving, "as asked" if asked else "the checkpoint's" if quantized else "the model's"


def _check_limits(caches: list[Cache]) -> None:
    """What is declared must also be readable as a topology."""
    if not caches:
        raise BadInput("describes a model that keeps no cache")
    if len(caches) > MAX_CACHES:
        raise BadInput(f"makes {len(caches):,} caches, more than the limit of {MAX_CACHES:,}")
    for cache in caches:
        if page_bytes(cache) > MAX_CONFIG_PAGE_BYTES:
            limit = f"the limit of {MAX_CONFIG_PAGE_BYTES >> 40} TiB"
            raise BadInput(f"makes a page of {cache.name} larger than {limit}")
        if cache.block_tokens > MAX_TOKENS:
            limit = f"the limit of {MAX_TOKENS:,} tokens"
            raise BadInput(f"makes a block of {cache.name} longer than {limit}")


def _max_len(config: Config) -> int:
    key = "model_max_length" if "model_max_length" in config else "max_position_embeddings"
    length = config.number(key)
    rope = config.section(config.first("rope_parameters", "rope_scaling"))
    kind = rope.text(rope.first("rope_type", "type"), "default")
    if kind in _STRETCHING_ROPES and config.text("model_type") != "gemma3_text":
        return max(int(length * rope.factor("factor")), 1)
    return length


def _assumptions(declared: Declared, dtype_reason: str, checkpoint_blocks: int) -> Iterator[str]:
    serving, caches = declared.serving, declared.caches
    if serving.engine == "vllm":
        yield "caches as vLLM 0.35.0 declares them on an H100"
    elif declared.groups:
        yield "caches and groups as vllm.cpp publishes them"
    else:
        yield "vllm.cpp is not modelled for this family: vLLM's caches, one group for each shape"
    reason = declared.block_reason or ("as asked" if serving.block_tokens else "the default")
    yield f"blocks of {max(cache.block_tokens for cache in caches):,} tokens: {reason}"
    yield f"KV dtype {declared.kv_dtype_note or f'{serving.kv_dtype}: {dtype_reason}'}"
    if serving.tp > 1:
        yield f"the caches of one of {serving.tp} GPUs"
    if serving.draft_tokens:
        layers = len({cache.layer for cache in caches if cache.draft})
        yield f"draft layers: {layers or 'none in the config; a separate model is not counted'}"
    if declared.borrows:
        yield f"layers that borrow another's cache: {len(declared.borrows)}"
    if any(isinstance(cache, StateCache) for cache in caches):
        yield f"checkpoint blocks with prefix caching: {checkpoint_blocks}"
    yield from declared.assumptions
