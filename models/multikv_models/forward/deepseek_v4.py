"""DeepSeek-V4: one softmax over a window of raw rows, compressed rows, and a sink."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

from multikv_contract import PagedSlot, Pooling, Reading, Selection
from multikv_models.forward.caches import Caches, Module, through_streams


@dataclass(frozen=True)
class _Rotary:
    embedding: Module
    kind: str

    def __call__(self, vectors: Tensor, positions: Tensor) -> Tensor:
        """vectors [n, heads, dim], positions [n]. A negative position undoes the rotation."""
        cos, sin = self.embedding(vectors, positions[None], self.kind)
        return apply_rotary_pos_emb(vectors, cos[0], sin[0])


def layers(model: Module, caches: Caches) -> Iterator[Tensor]:
    """Each layer's output, and last the hidden state that the head reads."""
    streams = model.embed_tokens(caches.tokens)[:, None].expand(-1, model.config.hc_mult, -1)
    for number, layer in enumerate(model.layers):
        rotate = _Rotary(model.rotary_emb, layer.self_attn.rope_layer_type)
        mix = partial(_attention, layer.self_attn, caches, f"model.layers.{number}.attn", rotate)
        experts = partial(_experts, layer.mlp, caches.tokens)
        streams = through_streams(layer.attn_hc, layer.input_layernorm, mix, streams)
        streams = through_streams(layer.ffn_hc, layer.post_attention_layernorm, experts, streams)
        yield streams
    yield model.norm(model.hc_head(streams[None]))[0]


def _experts(module: Module, tokens: Tensor, hidden: Tensor) -> Tensor:
    result: Tensor = module(hidden[None], input_ids=tokens[None])[0]
    return result


def _attention(
    module: Module, caches: Caches, name: str, rotate: _Rotary, hidden: Tensor
) -> Tensor:
    window = caches.paged(f"{name}.swa_cache")
    row = module.kv_norm(module.kv_proj(hidden))
    caches.store.write(window, rotate(row[:, None], caches.positions)[:, 0])
    low_rank = module.q_a_norm(module.q_a_proj(hidden))
    readings = [Reading(window)]
    if (compressor := module.compressor) is not None:
        compressed, selection = caches.paged(name), None
        indexer = getattr(compressor, "indexer", None)
        _compress(compressor, caches, name, compressed, rotate, hidden, overlap=indexer is not None)
        if indexer is not None:
            selection = _select(indexer, caches, name, rotate, hidden, low_rank)
        readings.append(Reading(compressed, selection))
    queries = module.q_b_norm(module.q_b_proj(low_rank).unflatten(1, (module.num_heads, -1)))
    queries = rotate(queries, caches.positions)
    attended = caches.store.attend(queries, readings, module.scaling, module.sinks)
    # Values are the rotated keys, so the result is turned back by the query's position.
    grouped = rotate(attended, -caches.positions).reshape(len(hidden), module.config.o_groups, -1)
    result: Tensor = module.o_b_proj(module.o_a_proj(grouped).flatten(1))
    return result


def _compress(
    module: Module,
    caches: Caches,
    owner: str,
    target: PagedSlot,
    rotate: _Rotary,
    hidden: Tensor,
    *,
    overlap: bool,
) -> None:
    """Raw values and gates wait in a short window until their run is complete."""
    raw = torch.cat([module.kv_proj(hidden), module.gate_proj(hidden)], dim=1)
    pooling = Pooling(module.compress_rate, module.position_bias, overlap)
    pooled = caches.pool(caches.paged(f"{owner}.compressor.state_cache"), raw, pooling)
    rows = rotate(module.kv_norm(pooled)[:, None], caches.run_positions(pooling.ratio))
    caches.store.write(target, rows[:, 0])


def _select(
    module: Module, caches: Caches, name: str, rotate: _Rotary, hidden: Tensor, low_rank: Tensor
) -> Selection:
    keys, scorer = caches.paged(f"{name}.indexer.k_cache"), module.scorer
    _compress(module, caches, f"{name}.indexer", keys, rotate, hidden, overlap=True)
    queries = module.q_b_proj(low_rank).unflatten(1, (module.num_heads, -1))
    weights = scorer.weights_proj(hidden) * scorer.weights_scaling * scorer.softmax_scale
    return caches.store.select(keys, rotate(queries, caches.positions), weights, module.index_topk)
