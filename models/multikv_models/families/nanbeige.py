"""Nanbeige: the layers run several times over, and each pass keeps its own keys and values."""

from multikv_contract.limits import MAX_LAYERS
from multikv_models.families.attention import attend, head_dim, kv_heads
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared

_NOT_UNDERSTOOD = ("loop_share_kv", "enable_double_loop_split", "enable_depth_attention")


def declare(config: Config, declared: Declared) -> None:
    for key in filter(config.flag, _NOT_UNDERSTOOD):
        raise config.error(key, "is not understood")
    loops = config.number("num_loops", 1, most=MAX_LAYERS // config.layers)
    heads, dim = kv_heads(config, declared.serving), head_dim(config)
    for layer, _ in declared.layers([None] * (loops * config.layers)):
        attend(declared, layer, heads, dim)
    declared.unmodelled.append(
        f"a cache for each of {config.layers} layers in each of {loops} loops; vLLM runs the "
        "checkpoint's own code, and declares one for each layer that this code reports"
    )
