"""Qwen3.8-Flash-Next: gated delta states, indexed attention, and a per-layer embedding (PLE)."""

from multikv_contract import StateTensor
from multikv_models.families.config import Config
from multikv_models.families.declared import Declared, Layer, Row
from multikv_models.families.latents import INDEXER
from multikv_models.families.serving import Serving
from multikv_models.families.states import (
    fit_states,
    gated_delta,
    gated_delta_dtype,
    history,
    recurrent_layers,
)
from multikv_reference.sizes import round_up

_ATTENTION, _STATES, _INDEXERS = range(3)

# Beside a raw key stand three int64 positions, each as wide as four of its numbers.
_POSITION_WIDTH, _POSITIONS = 4, 3


def declare(config: Config, declared: Declared) -> None:
    drafts = declared.draft_layers(
        config, "mtp_num_hidden_layers", False, default=1, prefix="mtp.layers"
    )
    layers = declared.layers(recurrent_layers(config)) + drafts
    if max(config.numbers("ple_layer_ids"), default=0) > config.layers:
        raise config.error("ple_layer_ids", f"names a layer past the last of {config.layers}")
    (_vllm if declared.serving.engine == "vllm" else _vllm_cpp)(config, declared, layers)


def _vllm(config: Config, declared: Declared, layers: list[tuple[Layer, bool]]) -> None:
    """An indexer keeps pooled rows, and a ring of the raw rows that are not pooled yet."""
    serving = declared.serving
    block = serving.block()
    ple_layers, ple_names = config.numbers("ple_layer_ids"), set()
    for layer, recurrent in layers:
        if layer.number + 1 in ple_layers:
            declared.state(layer, "ple", [_ple_history(config, serving)], block_tokens=block)
            ple_names.add(declared.caches[-1].name)
        if recurrent:
            tensors = gated_delta(config, serving, gated_delta_dtype(config, serving))
            declared.state(layer, "linear_attn", tensors, block_tokens=block)
            continue
        ratio = config.number("indexer_compress_ratio", most=block)
        row, raw = Row(config.number("indexer_head_dim"), serving.model_dtype), _raw_dim(config)
        # vLLM calls a raw row a key with no value. Halved, it is a kv row of the same bytes.
        declared.kv(
            layer,
            "self_attn.indexer.raw_key_cache",
            1,
            raw - raw // 2,
            raw // 2,
            block_tokens=round_up(ratio + serving.draft_tokens, ratio),
            dtype=row.dtype,
            keep="ring",
        )
        pooled = "self_attn.indexer.compressed_key_cache"
        declared.latent(layer, pooled, row, block_tokens=block, tokens_per_row=ratio)
        _attention(config, declared, layer, block)
    declared.layout = "block"
    if ple_names:  # Its own page does here what its type does there.
        declared.assumptions.append(
            "the PLE state is not padded; vLLM pads it and groups it apart, for the same capacity"
        )
    fit_states(declared, block, "gated_delta", unpadded=ple_names)


def _vllm_cpp(config: Config, declared: Declared, layers: list[tuple[Layer, bool]]) -> None:
    """An indexer keeps every raw row, and every state has room for the PLE, used or not."""
    serving = declared.serving
    block = serving.block(16)
    tensors = gated_delta(config, serving, "float32")
    if config.numbers("ple_layer_ids"):
        token_ids = config.number("ngram_size", least=2) - 1 + serving.draft_tokens
        tensors += [_ple_history(config, serving), StateTensor(shape=(token_ids,), dtype="int64")]
    for layer, recurrent in layers:
        if recurrent:
            declared.state(layer, "linear_attn", tensors, block_tokens=block, group=_STATES)
            continue
        _attention(config, declared, layer, block)
        row = Row(config.number("indexer_head_dim"), serving.model_dtype)
        declared.latent(layer, INDEXER, row, block_tokens=block, group=_INDEXERS)


def _attention(config: Config, declared: Declared, layer: Layer, block: int) -> None:
    heads, dim = declared.serving.kv_share(config, "num_key_value_heads"), config.number("head_dim")
    declared.kv(layer, "self_attn.attn", heads, dim, block_tokens=block, group=_ATTENTION)


def _ple_history(config: Config, serving: Serving) -> StateTensor:
    """The convolution is dilated by the n-gram size, and every GPU keeps all of it."""
    channels = config.number("hc_count") * config.number("hidden_size")
    taps = config.number("ple_conv_kernel_size", least=2) - 1
    return history(serving, channels, taps * config.number("ngram_size"))


def _raw_dim(config: Config) -> int:
    dim = config.number("indexer_head_dim", least=2)
    if "mrope_section" not in config.section(config.first("rope_parameters", "rope_scaling")):
        return dim
    return round_up(dim, _POSITION_WIDTH) + _POSITIONS * _POSITION_WIDTH
