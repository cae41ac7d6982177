"""From a model's `config.json` to the caches that an engine declares for it.

docs/models.md lists the families and what is assumed of each. No code of the model's is run.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from multikv_contract import BadInput, Cache, Layout, StateCache, Topology
from multikv_contract.limits import MAX_CACHES, MAX_CONFIG_PAGE_BYTES, MAX_LAYERS, MAX_TOKENS
from multikv_models.drafter import Drafter, drafter_caches
from multikv_models.families import FAMILIES, Family, gemma4, step3
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared
from multikv_models.families.release import MODELLED
from multikv_models.families.serving import Engine
from multikv_models.options import read_serving
from multikv_reference.sizes import page_bytes

# Under these kinds of rotary scaling, `max_position_embeddings` is the length before scaling.
_STRETCHING_ROPES = ("linear", "dynamic")


@dataclass(frozen=True)
class Declaration:
    """A topology, and what a plan of it needs to know about the model.

    `max_len` is the model's own limit, and `checkpoint_blocks` applies with prefix caching.
    `layout` and `prefix_caching` are what the engine would take. `unmodelled` says where the
    engine's own capacity may differ from a plan's.
    """

    topology: Topology
    max_len: int
    checkpoint_blocks: int
    assumptions: tuple[str, ...]
    layout: Layout = "block"
    prefix_caching: bool = False
    unmodelled: tuple[str, ...] = ()


def declare(
    config: Mapping[str, object],
    name: str,
    *,
    engine: Engine = "vllm",
    tp: int = 1,
    kv_dtype: str | None = None,
    draft_tokens: int = 0,
    block_tokens: int | None = None,
    prefix_caching: bool | None = None,
    vllm_version: str | None = None,
    gpu: str | None = None,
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
        "prefix_caching": prefix_caching,
        "vllm_version": vllm_version,
        "gpu": gpu,
    }
    return declare_served(config, name, options)[0]


def declare_served(
    config: Mapping[str, object],
    name: str,
    options: Mapping[str, object],
    drafter: Drafter | None = None,
) -> tuple[Declaration, Declared]:
    """`declare` with all that a launch line can say, and what the family made of it."""
    if not isinstance(config, Mapping):
        raise BadInput("must be a JSON object")
    outer = Config(config)
    text, family = _family(outer)
    text.number("num_hidden_layers", 1, most=MAX_LAYERS)  # even where a pattern gives the layers
    serving, dtype_reason = read_serving(Config(options), outer, text)
    serving = replace(serving, separate_drafter=drafter is not None)
    serving.share(text, "num_attention_heads")
    declared = Declared(serving, drafter=drafter_caches(drafter, serving) if drafter else [])
    family(text, declared)
    states = any(isinstance(cache, StateCache) for cache in declared.caches)
    _check_format(declared, states)
    _add_drafter(declared)
    _check_limits(declared.caches)
    vllm = serving.engine == "vllm"
    topology = Topology(
        name=name,
        caches=tuple(declared.caches),
        groups=None if vllm else declared.published_groups(),
        borrows=declared.borrows,
    )
    checkpoint_blocks = declared.checkpoint_blocks if vllm else 0
    caching = serving.caches_states if states else serving.prefix_caching is not False
    declaration = Declaration(
        topology,
        _max_len(text),
        checkpoint_blocks,
        tuple(_assumptions(declared, dtype_reason, checkpoint_blocks)),
        declared.layout if vllm else "pools",
        caching if vllm else bool(serving.prefix_caching),
        tuple(declared.unmodelled) if vllm else (),
    )
    return declaration, declared


def language_model(config: Mapping[str, object]) -> Config:
    """Its `model_type` is the whole model's if it states none."""
    outer = Config(config)
    if "text_config" not in outer:
        return outer
    text = outer.section("text_config")
    if "model_type" in text or "model_type" not in outer:
        return text
    return Config({**text.fields, "model_type": outer.text("model_type")}, text.path)


def _family(outer: Config) -> tuple[Config, Family]:
    text = language_model(outer.fields)
    model_type = text.text("model_type")
    if model_type not in FAMILIES:
        from multikv_models.unlisted import unlisted_family

        return unlisted_family(outer.fields, text)
    family = FAMILIES[model_type]
    if text.section("per_layer_config").fields and family not in (gemma4.declare, step3.declare):
        raise text.error("per_layer_config", f"is not understood for {model_type}")
    return text, family


def _check_format(declared: Declared, states: bool) -> None:
    packing = declared.serving.kv_format
    if packing and packing not in declared.formats:
        raise BadInput(f"{packing} is not modelled for this model's attention", "kv_dtype")
    if packing and packing.startswith("turboquant") and not states:
        cause = "is modelled only beside recurrent states: elsewhere vLLM leaves four layers whole"
        raise BadInput(f"{packing} {cause}", "kv_dtype")


def _add_drafter(declared: Declared) -> None:
    """Its layers follow the model's, and take the model's block size."""
    if not declared.caches:
        return
    first = max(cache.layer for cache in declared.caches) + 1
    block = max(cache.block_tokens for cache in declared.caches)
    declared.caches += [
        replace(cache, layer=first + cache.layer, block_tokens=block) for cache in declared.drafter
    ]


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
        release, gpu = serving.release, serving.gpu.name
        older = "" if release.minor == MODELLED else f", with the defaults of {release.name}"
        article = "an" if gpu[0] in "AHLR" else "a"
        verb = "declares them" if declared.listed else "would lay them out"
        yield f"caches as vLLM 0.{MODELLED}.0 {verb} on {article} {gpu}{older}"
    elif declared.groups:
        yield "caches and groups as vllm.cpp publishes them"
    else:
        yield "vllm.cpp is not modelled for this family: vLLM's caches, one group for each shape"
    reason = declared.block_reason or ("as asked" if serving.block_tokens else "the default")
    yield f"blocks of {max(cache.block_tokens for cache in caches):,} tokens: {reason}"
    dtype = f"{serving.kv_format or serving.kv_dtype}: {dtype_reason}"
    yield f"KV dtype {declared.kv_dtype_note or dtype}"
    if serving.tp > 1:
        yield f"the caches of one of {serving.tp} GPUs"
    if serving.draft_tokens:
        layers = len({cache.layer for cache in caches if cache.draft})
        none = "none" if serving.separate_drafter else "none in the config"
        yield f"draft layers: {layers or none}"
    if declared.borrows:
        yield f"layers that borrow another's cache: {len(declared.borrows)}"
    if any(isinstance(cache, StateCache) for cache in caches):
        yield f"checkpoint blocks with prefix caching: {checkpoint_blocks}"
    yield from declared.assumptions
