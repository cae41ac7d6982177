"""From a model's `config.json` to the caches that an engine declares for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, cast

from multikv_contract import Cache, Dtype, KvCache, LatentCache, StateCache, StateTensor, Topology
from multikv_contract.fields import dtype_name
from multikv_models.families.config import Config

Roles = list[tuple[int, Cache]]


@dataclass(frozen=True)
class Declaration:
    """A topology, and what a plan of it needs to know about the model."""

    topology: Topology
    max_len: int
    checkpoint_blocks: int
    assumptions: tuple[str, ...]
    vllm_policy_refusal: str | None = None


def declare(
    config: Mapping[str, object],
    name: str,
    *,
    engine: Literal["vllm", "vllm.cpp"] = "vllm",
    tp: int = 1,
    kv_dtype: str | None = None,
    draft_tokens: int = 0,
) -> Declaration:
    """The caches of the model that `config` describes."""
    asked = Config({"engine": engine, "tp": tp, "draft_tokens": draft_tokens})
    asked.choice("engine", {"vllm.cpp": None})
    asked.number("tp", most=1)
    asked.number("draft_tokens", least=0, most=0)
    text = Config(config)
    if "text_config" in text:
        text = text.section("text_config")
    dtype = cast(Dtype, "bfloat16" if kv_dtype in (None, "auto") else dtype_name(kv_dtype))
    families = {"glm5_next_text": _glm, "qwen4_exp_text": _qwen, "deepseek_v4": _deepseek}
    roles = text.choice("model_type", families)(text, dtype)
    groups = tuple(
        tuple(cache.name for role, cache in roles if role == group)
        for group in sorted({role for role, _ in roles})
    )
    topology = Topology(name=name, caches=tuple(cache for _, cache in roles), groups=groups)
    return Declaration(topology, text.number("max_position_embeddings"), 0, ())


_LINEAR = {
    "linear_attention": True,
    "full_attention": False,
    "indexed_attention": False,
    "deepseek_sparse_attention": False,
}


def _glm(config: Config, dtype: Dtype) -> Roles:
    linear = config.section("linear_attn_config")
    heads = linear.number("num_heads", config.number("linear_num_heads", 64))
    dim = linear.number("head_dim", config.number("linear_head_dim", 128))
    kernel = linear.number("short_conv_kernel_size", config.number("linear_conv_kernel_dim", 4))
    tensors = (
        StateTensor(shape=(3 * heads * dim, kernel - 1), dtype=dtype),
        StateTensor(shape=(heads, dim, dim), dtype="float32"),
    )
    owns = config.layer_choices("indexer_types", {"full": True, "shared": False})
    rows = [(0, "attn", config.number("kv_lora_rank"))]
    indexer = (2, "indexer.k_cache", 2 * config.number("index_head_dim") + 1)
    roles: Roles = []
    for layer, recurrent in enumerate(config.layer_choices("layer_types", _LINEAR)):
        if recurrent:
            name = f"model.layers.{layer}.linear_attn"
            roles.append((1, StateCache(name=name, layer=layer, block_tokens=64, tensors=tensors)))
            continue
        for role, suffix, width in [*rows, indexer] if owns[layer] else rows:
            name = f"model.layers.{layer}.self_attn.{suffix}"
            cache = LatentCache(name=name, layer=layer, block_tokens=64, dim=width, dtype=dtype)
            roles.append((role, cache))
    return roles


def _qwen(config: Config, dtype: Dtype) -> Roles:
    keys, values = config.number("linear_num_key_heads"), config.number("linear_num_value_heads")
    key, value = config.number("linear_key_head_dim"), config.number("linear_value_head_dim")
    kernel = config.number("linear_conv_kernel_dim")
    tensors = [
        StateTensor(shape=(2 * keys * key + values * value, kernel - 1), dtype=dtype),
        StateTensor(shape=(values, value, key), dtype="float32"),
    ]
    if config.each("ple_layer_ids", Config.number):
        ngram = config.number("ngram_size")
        channels = config.number("hc_count") * config.number("hidden_size")
        history = (config.number("ple_conv_kernel_size") - 1) * ngram
        tensors.append(StateTensor(shape=(channels, history), dtype=dtype))
        tensors.append(StateTensor(shape=(ngram - 1,), dtype="int64"))
    roles: Roles = []
    for layer, recurrent in enumerate(config.layer_choices("layer_types", _LINEAR)):
        prefix = f"model.layers.{layer}"
        if recurrent:
            name = f"{prefix}.linear_attn"
            state = StateCache(name=name, layer=layer, block_tokens=16, tensors=tuple(tensors))
            roles.append((1, state))
            continue
        kv = KvCache(
            name=f"{prefix}.self_attn.attn",
            layer=layer,
            block_tokens=16,
            heads=config.number("num_key_value_heads"),
            key_dim=config.number("head_dim"),
            dtype=dtype,
        )
        indexer = LatentCache(
            name=f"{prefix}.self_attn.indexer.k_cache",
            layer=layer,
            block_tokens=16,
            dim=config.number("indexer_head_dim"),
            dtype=dtype,
        )
        roles += [(0, kv), (2, indexer)]
    return roles


def _deepseek(config: Config, dtype: Dtype) -> Roles:
    sparse, heavy = "compressed_sparse_attention", "heavily_compressed_attention"
    rates = config.section("compress_rates")
    ratios = {sparse: rates.number(sparse, 4), heavy: rates.number(heavy, 128)}
    kinds = config.layer_choices("layer_types", {k: k for k in (*ratios, "sliding_attention")})
    dim, index_dim = config.number("head_dim"), config.number("index_head_dim")
    roles: Roles = []

    def add(role: int, suffix: str, dim: int, block: int, span: int = 0, ratio: int = 1) -> None:
        cache = LatentCache(
            name=f"model.layers.{layer}.attn{suffix}",
            layer=layer,
            dim=dim,
            dtype="float32" if "state" in suffix else dtype,
            block_tokens=block,
            keep="window" if span else "all",
            span=span or None,
            tokens_per_row=ratio,
        )
        roles.append((role, cache))

    for layer, kind in enumerate(kinds):  # noqa: B007
        add(3, ".swa_cache", dim, 64, config.number("sliding_window"))
        if kind == sparse:
            add(0, "", dim, 256, ratio=ratios[kind])
            add(4, ".compressor.state_cache", 4 * dim, 4, 2 * ratios[kind])
            add(2, ".indexer.k_cache", index_dim, 256, ratio=ratios[kind])
            add(5, ".indexer.compressor.state_cache", 4 * index_dim, 4, 2 * ratios[kind])
        elif kind == heavy:
            add(1, "", dim, 256, ratio=ratios[kind])
            add(6, ".compressor.state_cache", 2 * dim, 8, ratios[kind])
    return roles
