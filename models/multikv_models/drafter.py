"""The caches of a draft model that has a checkpoint of its own."""

from dataclasses import dataclass, replace

from multikv_contract import BadInput, Cache, LatentCache, PagedCache, StateCache
from multikv_models.families import FAMILIES, attention, deepseek_v3
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared
from multikv_models.families.serving import Serving, kv_dtype_fields
from multikv_models.source import Source

PROJECTING = ("dflash", "dspark")


@dataclass(frozen=True)
class Drafter:
    """What proposes the drafts, if the model's own layers do not. An n-gram lookup has no `source`.

    Whatever is None is the model's own.
    """

    method: str
    source: Source | None = None
    tp: int | None = None
    kv_dtype: str | None = None


def drafter_caches(drafter: Drafter, target: Serving) -> list[PagedCache]:
    """With their own layer numbers and block size, as if the draft model ran alone."""
    if drafter.source is None:
        return []
    serving = replace(target, tp=drafter.tp or target.tp, draft_tokens=0, prefix="draft.layers")
    if drafter.kv_dtype:
        asked = Config({"kv_cache_dtype": drafter.kv_dtype}, "--speculative-config ")
        serving = replace(serving, **kv_dtype_fields(asked, "kv_cache_dtype", target.model_dtype))
    outer = Config(drafter.source.fields)
    inner = outer.first("transformer_layer_config", "text_config")
    config = outer.section(inner) if inner in outer else outer
    # An EAGLE or DFlash head names a type of its own, and is a few plain layers.
    plain = deepseek_v3.declare if "kv_lora_rank" in config else attention.declare
    declared = Declared(serving)
    try:
        FAMILIES.get(config.text("model_type", ""), plain)(config, declared)
        caches = [_paged(cache) for cache in declared.caches]
    except BadInput as error:
        raise drafter.source.blame(error) from None
    # Of the drafters that project the model's hidden states, only full latents are sharded.
    latents = all(isinstance(cache, LatentCache) and not cache.span for cache in caches)
    whole = target.dcp > 1 and drafter.method in PROJECTING and not latents
    return [replace(cache, replicated=whole) for cache in caches]


def _paged(cache: Cache) -> PagedCache:
    if isinstance(cache, StateCache):
        raise BadInput("keeps recurrent states, and such a draft model is not modelled")
    return replace(cache, draft=True)
