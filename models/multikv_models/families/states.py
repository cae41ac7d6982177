"""Recurrent states: their tensors, and the block size at which they fit attention pages."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from math import lcm
from typing import Literal, NamedTuple

from multikv_contract import BadInput, Cache, Dtype, KvCache, LatentCache, StateCache, StateTensor
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared
from multikv_models.families.serving import Serving, read_dtype
from multikv_reference.sizes import content_bytes, round_up

RECURRENT = {
    "linear_attention": True,
    "full_attention": False,
    "indexed_attention": False,
    "deepseek_sparse_attention": False,
}

_LATENT_BLOCK_STEP = 128

Kernel = Literal[
    "gated_delta", "kimi_delta", "bounded_kimi_delta", "glm_delta", "mamba2", "short_conv"
]


class _Checkpoints(NamedTuple):
    """A prefill kernel saves a state at multiples of `step` tokens, from these minor releases."""

    step: int
    from_hopper: int
    on_any_gpu: int


_CHECKPOINTS: dict[Kernel, _Checkpoints] = {
    "gated_delta": _Checkpoints(64, 33, 35),
    "kimi_delta": _Checkpoints(64, 35, 35),
    "bounded_kimi_delta": _Checkpoints(64, 29, 35),
    "glm_delta": _Checkpoints(64, 32, 35),
    "mamba2": _Checkpoints(1, 32, 32),
    "short_conv": _Checkpoints(1, 35, 35),
}


def recurrent_layers(config: Config) -> list[bool]:
    """For each layer, whether it keeps a state."""
    if "layer_types" in config or "full_attention_interval" not in config:
        return config.layer_choices("layer_types", RECURRENT)
    interval = config.number("full_attention_interval")
    return [(layer + 1) % interval != 0 for layer in range(config.layers)]


def history(serving: Serving, channels: int, tokens: int) -> StateTensor:
    """What a convolution remembers. It keeps the drafts too, until they are judged."""
    dtype = serving.history_dtype or serving.model_dtype
    return StateTensor(shape=(channels, tokens + serving.draft_tokens), dtype=dtype)


def gated_delta(config: Config, serving: Serving, dtype: Dtype) -> list[StateTensor]:
    """Qwen's state: one convolution over queries, keys and values, and a matrix per value head."""
    key_heads = serving.share(config, "linear_num_key_heads")
    value_heads = serving.share(config, "linear_num_value_heads")
    key_dim = config.number("linear_key_head_dim")
    value_dim = config.number("linear_value_head_dim")
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    return [
        history(serving, channels, config.number("linear_conv_kernel_dim", least=2) - 1),
        StateTensor(shape=(value_heads, value_dim, key_dim), dtype=dtype),
    ]


def gated_delta_dtype(config: Config, serving: Serving) -> Dtype:
    """vLLM keeps the matrices in the model's dtype unless the config names another."""
    dtype = read_dtype(config, "mamba_ssm_dtype", serving.history_dtype or serving.model_dtype)
    return "float32" if serving.exact else serving.state_dtype or dtype


def kimi_delta(config: Config, serving: Serving) -> list[StateTensor]:
    """The state of Kimi and GLM: as Qwen's, with one head count and one head size."""
    keys = ("linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim")
    if "linear_attn_config" in config:
        config = config.section("linear_attn_config")
        keys = ("num_heads", "head_dim", "short_conv_kernel_size")
    heads, dim = serving.share(config, keys[0]), config.number(keys[1])
    return [
        history(serving, 3 * heads * dim, config.number(keys[2], least=2) - 1),
        StateTensor(shape=(heads, dim, dim), dtype=serving.state_dtype or "float32"),
    ]


def fit_states(
    declared: Declared, step: int, kernel: Kernel | None = None, *, unpadded: Collection[str] = ()
) -> None:
    """vLLM's step for hybrids: the block grows until an attention page holds the largest state.

    It grows in multiples of `step` tokens and of what the kernels need, and every state is padded
    to that page. Rings keep their size. A `kernel` that saves checkpoints takes a block for them.
    """
    serving = declared.serving
    states = [content_bytes(cache) for cache in declared.caches if isinstance(cache, StateCache)]
    token = _token_bytes(declared.caches)
    if serving.engine != "vllm" or not states or not token:
        return
    latent = any(isinstance(c, LatentCache) and c.tokens_per_row == 1 for c in declared.caches)
    if latent and serving.release.has("latent blocks in steps of 128"):
        step = max(step, _LATENT_BLOCK_STEP)
    if kernel and _saves_checkpoints(_CHECKPOINTS[kernel], serving):
        declared.checkpoint_blocks = 1
        step = lcm(step, _CHECKPOINTS[kernel].step if serving.caches_states else 1)
    drafted = _token_bytes([cache for cache in declared.drafter if isinstance(cache, KvCache)])
    if drafted > token and not latent and serving.release.has("blocks fitted to the drafter"):
        token = lcm(token, drafted)
    state = max(states)
    page = round_up(state, step * token)
    block = page // token

    def fitted(cache: Cache) -> Cache:
        if isinstance(cache, StateCache):
            padded = None if cache.name in unpadded or content_bytes(cache) == page else page
            return replace(cache, block_tokens=block, page_bytes=padded)
        if cache.keep != "ring":
            return replace(cache, block_tokens=block)
        if block % cache.block_tokens:
            cause = f"makes a ring of {cache.block_tokens} rows, and vLLM needs one that divides"
            raise BadInput(f"{cause} its block of {block:,} tokens", "draft_tokens")
        return cache

    declared.caches = [fitted(cache) for cache in declared.caches]
    declared.block_reason = (
        f"the least multiple of {step} whose attention page ({page:,} bytes) "
        f"holds a state ({state:,} bytes)"
    )


def _token_bytes(caches: Iterable[Cache]) -> int:
    """The widest row of any cache that keeps one for each token."""
    rows = (
        content_bytes(replace(cache, block_tokens=1))
        for cache in caches
        if not isinstance(cache, StateCache) and cache.keep != "ring" and cache.tokens_per_row == 1
    )
    return max(rows, default=0)


def _saves_checkpoints(checkpoints: _Checkpoints, serving: Serving) -> bool:
    since = checkpoints.from_hopper if serving.gpu.generation >= 9 else checkpoints.on_any_gpu
    return serving.release.minor >= since
