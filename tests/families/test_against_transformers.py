"""Each family's topology, against the cache tensors that a small transformers model fills."""

from collections import Counter
from functools import cache

import pytest
import torch
import transformers
from small_configs import FIELDS, small_config, small_json

from multikv_contract import KvCache, StateCache
from multikv_models.declare import declare
from multikv_models.families import FAMILIES

TOKENS = 48  # longer than every window, and a multiple of every compression ratio


@cache
def filled_layers(model_type):
    build = transformers.AutoModel.from_config
    if model_type == "step3p5":
        build = transformers.Step3p7TextModel
    model = build(small_config(model_type)).eval()
    with torch.no_grad():
        output = model(torch.arange(3, 3 + TOKENS)[None], use_cache=True)
    return output.past_key_values.layers


def tensors(layer, attribute):
    found = getattr(layer, attribute, None) or {}
    return {key: value[0] for key, value in found.items() if value is not None and value.numel()}


def kept_rows(model_type, layer):
    """The (rows, heads, key width, value width) of each paged tensor of a transformers layer."""
    if getattr(layer, "keys", None) is not None:
        heads, rows, key_dim = layer.keys[0].shape
        rows += layer.is_sliding  # a window's last token is the one being read
        value_dim = 0 if layer.values is None else layer.values.shape[-1]
        if model_type == "deepseek_v4":
            yield rows, 1, key_dim, 0  # its keys are its values
        elif "kv_lora_rank" in FIELDS[model_type]:
            yield rows, 1, key_dim + value_dim, 0
        else:
            yield rows, heads, key_dim, value_dim
    for compressed in tensors(layer, "compressed_states").values():
        yield len(compressed), 1, compressed.shape[1], 0
    if model_type == "deepseek_v4":
        for raw in tensors(layer, "compression_tails").values():
            yield len(raw), 1, raw.shape[1], 0


def kept_states(model_type, layer):
    """transformers keeps a whole kernel of inputs where engines keep all but the newest, and
    it keeps a gated delta matrix transposed. vLLM keeps the PLE's token ids outside the pool."""
    convolutions = tensors(layer, "conv_states")
    if convolutions:
        channels, kernel = convolutions[0].shape
        yield channels, kernel - 1
        *heads, first, second = tensors(layer, "recurrent_states")[0].shape
        yield (*heads, second, first) if model_type.startswith("qwen") else (*heads, first, second)
    if 1 in convolutions:
        yield tuple(convolutions[1].shape)


def declared_shapes(caches):
    for one in caches:
        if isinstance(one, StateCache):
            yield from (tensor.shape for tensor in one.tensors)
        elif one.keep != "ring":
            rows = one.span or TOKENS // one.tokens_per_row
            if isinstance(one, KvCache):
                yield rows, one.heads, one.key_dim, one.value_dim
            else:
                yield rows, 1, one.dim, 0


def topology_of(model_type, engine="vllm"):
    return declare(small_json(model_type), "small", engine=engine, kv_dtype="float32").topology


@pytest.mark.parametrize("model_type", FIELDS)
def test_each_layer_declares_what_transformers_keeps(model_type):
    caches = topology_of(model_type).caches
    kept = [
        Counter([*kept_rows(model_type, layer), *kept_states(model_type, layer)])
        for layer in filled_layers(model_type)
    ]
    declared = [
        Counter(declared_shapes(one for one in caches if one.layer == number))
        for number in range(len(kept))
    ]
    assert declared == kept
    assert max(one.layer for one in caches) < len(kept)


def test_every_model_type_that_transformers_can_build_is_compared():
    other_names = {"glm5_next", "kimi_k2", "minimax_m3", "minimax_m3_vl", "step3p7"}
    not_in_transformers = {"deepseek_v41", "deepseek_v41_text", "nanbeige", "nemotron-nas"}
    assert set(FAMILIES) - set(FIELDS) == other_names | not_in_transformers


def test_glm_ring_holds_the_raw_rows_that_transformers_holds():
    (ring,) = (c for c in topology_of("glm5_next_text").caches if c.name.endswith("tail_cache"))
    raw = tensors(filled_layers("glm5_next_text")[3], "compression_tails")["indexer"]
    assert (ring.block_tokens, ring.key_dim + ring.value_dim) == raw.shape


def test_every_published_qwen_state_has_room_for_the_ple_layer():
    ple = tensors(filled_layers("qwen4_exp_text")[1], "conv_states")
    states = [c for c in topology_of("qwen4_exp_text", "vllm.cpp").caches if c.kind == "state"]
    assert len(states) == 3
    for state in states:
        assert [tensor.shape for tensor in state.tensors[2:]] == [ple[1].shape, ple[2].shape]


def test_published_deepseek_caches_are_vllms_in_another_order():
    published = topology_of("deepseek_v4", "vllm.cpp").caches
    assert set(published) == set(topology_of("deepseek_v4").caches)
