"""GLM-5.3-Flash: per-channel delta rule, and latent attention over what an indexer selects."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from multikv_contract import Pooling, Reading, Selection
from multikv_models.forward.caches import Caches, Module, through_streams, unit_length


def layers(model: Module, caches: Caches) -> Iterator[Tensor]:
    """Each layer's output, and last the hidden state that the head reads."""
    streams = model.embed_tokens(caches.tokens)[:, None].expand(-1, model.config.hc_mult, -1)
    for number, layer in enumerate(model.layers):
        mixer = _recurrent if layer.block_type == "linear_attention" else _latent
        mix = partial(mixer, layer.self_attn, caches, f"model.layers.{number}")
        streams = through_streams(layer.attn_hc, layer.input_layernorm, mix, streams)
        streams = through_streams(layer.ffn_hc, layer.post_attention_layernorm, layer.mlp, streams)
        yield streams
    yield model.norm(model.hc_head(streams[None]))[0]


def _recurrent(module: Module, caches: Caches, prefix: str, hidden: Tensor) -> Tensor:
    name, by_head = f"{prefix}.linear_attn", (len(hidden), module.num_heads, module.head_dim)
    projected = [each(hidden) for each in (module.q_proj, module.k_proj, module.v_proj)]
    mixed = caches.convolve(name, 0, module.conv1d, torch.cat(projected, dim=1))
    queries, keys, values = (part.reshape(by_head) for part in mixed.chunk(3, dim=1))
    recalled = caches.store.delta(
        caches.state(name),
        1,
        unit_length(queries) * module.head_dim**-0.5,
        unit_length(keys),
        values,
        module.forget_gate(hidden[None])[0],
        module.b_proj(hidden).sigmoid(),
    )
    gate = module.g_b_proj(module.g_a_proj(hidden)).view(by_head)
    result: Tensor = module.o_proj(module.o_norm(recalled, gate).flatten(1))
    return result


def _latent(module: Module, caches: Caches, prefix: str, hidden: Tensor) -> Tensor:
    """The key and value projections move to the query's side, so only the latent is read."""
    slot = caches.paged(f"{prefix}.self_attn.attn")
    caches.store.write(slot, module.kv_a_layernorm(module.kv_a_proj_with_mqa(hidden)))
    low_rank = module.q_a_layernorm(module.q_a_proj(hidden))
    selection = _select(module.indexer, caches, f"{prefix}.self_attn.indexer", hidden, low_rank)
    expansion = module.kv_b_proj.weight.unflatten(0, (module.num_heads, -1))
    to_key, to_value = expansion.split([module.qk_nope_head_dim, module.v_head_dim], dim=1)
    queries = module.q_b_proj(low_rank).unflatten(1, (module.num_heads, -1))
    queries = torch.einsum("thk,hkl->thl", queries, to_key)
    latents = caches.store.attend(queries, [Reading(slot, selection)], module.scaling)
    result: Tensor = module.o_proj(torch.einsum("thl,hvl->thv", latents, to_value).flatten(1))
    return result


def _select(
    module: Module, caches: Caches, name: str, hidden: Tensor, low_rank: Tensor
) -> Selection:
    """A raw row is a key, its gates, and a flag that the token is no padding."""
    gates = hidden @ module.index_kpool_compress_gate.T
    raw = torch.cat([module.k_norm(module.wk(hidden)), gates, torch.ones_like(gates[:, :1])], dim=1)
    ratio = module.index_kpool
    pooling = Pooling(ratio, module.index_kpool_compress_ape)
    keys = caches.indexer_keys(name, raw, pooling, lambda pooled, _: pooled)
    queries = module.wq_b(low_rank).unflatten(1, (module.n_heads, -1))
    weights = module.weights_proj(hidden) * module.n_heads**-0.5 * module.softmax_scale
    runs = caches.store.select(keys, queries, weights, module.index_topk // ratio)
    return caches.tokens_of_runs(runs, ratio)
