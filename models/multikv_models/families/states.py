"""Recurrent states: their tensors, and the block size at which they fit attention pages."""

from collections.abc import Collection
from dataclasses import replace

from multikv_contract import BadInput, Cache, Dtype, StateCache, StateTensor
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

# In tokens: where the delta kernels can save a checkpoint, and what the latent kernels need.
CHECKPOINT_STEP = 64
LATENT_BLOCK_STEP = 128


def recurrent_layers(config: Config) -> list[bool]:
    """For each layer, whether it keeps a state."""
    if "layer_types" in config or "full_attention_interval" not in config:
        return config.layer_choices("layer_types", RECURRENT)
    interval = config.number("full_attention_interval")
    return [(layer + 1) % interval != 0 for layer in range(config.layers)]


def history(serving: Serving, channels: int, tokens: int) -> StateTensor:
    """What a convolution remembers. It keeps the drafts too, until they are judged."""
    return StateTensor(shape=(channels, tokens + serving.draft_tokens), dtype=serving.model_dtype)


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
    dtype = read_dtype(config, "mamba_ssm_dtype", serving.model_dtype)
    return "float32" if serving.exact else dtype


def kimi_delta(config: Config, serving: Serving) -> list[StateTensor]:
    """The state of Kimi and GLM: as Qwen's, with one head count and one head size."""
    keys = ("linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim")
    if "linear_attn_config" in config:
        config = config.section("linear_attn_config")
        keys = ("num_heads", "head_dim", "short_conv_kernel_size")
    heads, dim = serving.share(config, keys[0]), config.number(keys[1])
    return [
        history(serving, 3 * heads * dim, config.number(keys[2], least=2) - 1),
        StateTensor(shape=(heads, dim, dim), dtype="float32"),
    ]


def fit_states(declared: Declared, step: int, *, unpadded: Collection[str] = ()) -> None:
    """vLLM's step for hybrids: the block grows until an attention page holds the largest state.

    It grows in multiples of `step` tokens, and every state is padded to that page. Rings keep
    their size.
    """
    states = [content_bytes(cache) for cache in declared.caches if isinstance(cache, StateCache)]
    token_bytes = [
        content_bytes(replace(cache, block_tokens=1))
        for cache in declared.caches
        if not isinstance(cache, StateCache) and cache.keep != "ring" and cache.tokens_per_row == 1
    ]
    if declared.serving.engine != "vllm" or not states or not token_bytes:
        return
    state, token = max(states), max(token_bytes)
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
