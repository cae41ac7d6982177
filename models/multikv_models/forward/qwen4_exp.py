"""Qwen3.8-Flash-Next: per-head delta rule, selected grouped attention, and n-gram embeddings."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.models.qwen4_exp.modeling_qwen4_exp import apply_rotary_pos_emb

from multikv_contract import Pooling, Reading, Selection
from multikv_models.forward.caches import Caches, Module, unit_length

Rotate = Callable[[Tensor, Tensor], Tensor]  # vectors [n, heads, dim], positions [n]
_CONVOLUTION, _MATRIX, _PLE_CONVOLUTION, _LAST_TOKENS = range(4)  # the tensors of a state


def layers(model: Module, caches: Caches) -> Iterator[Tensor]:
    """Each layer's output, and last the hidden state that the head reads."""

    def rotate(vectors: Tensor, positions: Tensor) -> Tensor:
        cos, sin = model.rotary_emb(vectors, positions[None, None])
        rotated: Tensor = apply_rotary_pos_emb(vectors, cos=cos[0], sin=sin[0])  # type: ignore[no-untyped-call]
        return rotated

    streams = model.embed_tokens(caches.tokens).repeat(1, model.config.hc_count)
    for number, layer in enumerate(model.layers):
        state, attention = f"model.layers.{number}.linear_attn", f"model.layers.{number}.self_attn"
        if layer.ple is not None:
            streams = streams + _ple(layer.ple, caches, state, streams)
        if layer.layer_type == "linear_attention":
            mix = partial(_recurrent, layer.linear_attn, caches, state)
        else:
            mix = partial(_attention, layer.self_attn, caches, attention, rotate)
        streams = _inject(layer.attn_hyper_connection, mix, streams)
        streams = _inject(layer.mlp_hyper_connection, partial(_experts, layer.mlp), streams)
        yield streams
    yield model.hyper_connection_mixer(streams)


def _inject(connection: Module, block: Callable[[Tensor], Tensor], streams: Tensor) -> Tensor:
    merged, _, shares = connection(streams)
    result: Tensor = streams + (shares[..., None] * block(merged)[:, None]).flatten(1)
    return result


def _experts(module: Module, hidden: Tensor) -> Tensor:
    result: Tensor = module(hidden[None])[0]
    return result


def _recurrent(module: Module, caches: Caches, name: str, hidden: Tensor) -> Tensor:
    mixed = caches.convolve(name, _CONVOLUTION, module.conv1d, module.in_proj_qkv(hidden))
    *pair, values = mixed.tensor_split([module.key_dim, 2 * module.key_dim], dim=1)
    sharing = module.num_v_heads // module.num_k_heads
    queries, keys = (
        unit_length(part.reshape(len(hidden), module.num_k_heads, -1)).repeat_interleave(
            sharing, dim=1
        )
        for part in pair
    )
    log_decay = -module.A_log.exp() * softplus(module.in_proj_a(hidden) + module.dt_bias)
    recalled = caches.store.delta(
        caches.state(name),
        _MATRIX,
        queries * module.head_k_dim**-0.5,
        keys,
        values.reshape(len(hidden), module.num_v_heads, -1),
        log_decay[..., None],
        module.in_proj_b(hidden).sigmoid(),
    )
    gated = module.norm(recalled, module.in_proj_z(hidden).view_as(recalled))
    result: Tensor = module.out_proj(gated.flatten(1))
    return result


def _attention(module: Module, caches: Caches, name: str, rotate: Rotate, hidden: Tensor) -> Tensor:
    slot, by_head = caches.paged(f"{name}.attn"), (-1, module.head_dim)
    keys = rotate(module.k_norm(module.k_proj(hidden).unflatten(1, by_head)), caches.positions)
    values = module.v_proj(hidden).unflatten(1, by_head)
    caches.store.write(slot, torch.cat([keys, values], dim=2).flatten(1))
    queries, gate = module.q_proj(hidden).unflatten(1, (-1, 2, module.head_dim)).unbind(2)
    queries = rotate(module.q_norm(queries), caches.positions)
    selection = _select(module.indexer, caches, f"{name}.indexer", rotate, hidden)
    attended = caches.store.attend(queries, [Reading(slot, selection)], module.scaling)
    result: Tensor = module.o_proj((attended * gate.sigmoid()).flatten(1))
    return result


def _select(module: Module, caches: Caches, name: str, rotate: Rotate, hidden: Tensor) -> Selection:
    """A pooled key is the mean of its run, normalized and rotated to the run's first position."""

    def finish(pooled: Tensor, positions: Tensor) -> Tensor:
        return rotate(module.k_layernorm(pooled)[:, None], positions)[:, 0]

    projected = module.index_qk_proj(hidden).unflatten(1, (-1, module.index_head_dim))
    ratio = module.compress_ratio
    keys = caches.indexer_keys(name, projected[:, -1], Pooling(ratio), finish)
    queries = rotate(module.q_layernorm(projected[:, :-1]), caches.positions)
    weights = torch.full_like(queries[..., 0], module.index_head_dim**-0.5)
    runs = caches.store.select(keys, queries, weights, module.token_budget // ratio)
    return caches.tokens_of_runs(runs, ratio)


def _ple(module: Module, caches: Caches, name: str, streams: Tensor) -> Tensor:
    """Each token's n-grams are embedded, gated into every stream, and convolved."""
    # Ids are kept relative to end-of-text, which is what stands before a sequence's start.
    end_of_text = module.ple_embedding.eos_token_id
    last = caches.store.taps(caches.state(name), _LAST_TOKENS, caches.tokens[:, None] - end_of_text)
    embedded = module.ple_embedding(last[:, 0] + end_of_text, None)[:, -1]
    by_stream = (module.hc_count, module.hidden_size)
    keys = module.norm_key(module.key_proj(embedded)).unflatten(1, by_stream)
    match = (keys * module.norm_query(streams).unflatten(1, by_stream)).sum(dim=2, keepdim=True)
    match = match * module.hidden_size**-0.5
    gate = (match.sign() * match.abs().clamp(min=1e-6).sqrt()).sigmoid()
    gated: Tensor = (gate * module.value_proj(embedded)[:, None]).flatten(1)
    return gated + caches.convolve(name, _PLE_CONVOLUTION, module.conv1d, module.norm_conv(gated))
