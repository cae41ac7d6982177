"""Gemma 4: grouped attention to every row or to a window, in a cache that may be borrowed."""

from collections.abc import Iterator

import torch
from torch import Tensor
from transformers.models.gemma4.modeling_gemma4 import apply_rotary_pos_emb

from multikv_contract import Reading
from multikv_models.forward.caches import Caches, Module


def layers(model: Module, caches: Caches) -> Iterator[Tensor]:
    """Each layer's output, and last the hidden state that the head reads."""
    hidden = model.embed_tokens(caches.tokens)
    for number, layer in enumerate(model.layers):
        name = f"model.layers.{number}.self_attn.attn"
        normed = layer.input_layernorm(hidden)
        attended = _attention(layer.self_attn, caches, name, model.rotary_emb, normed)
        hidden = hidden + layer.post_attention_layernorm(attended)
        fed = layer.mlp(layer.pre_feedforward_layernorm(hidden))
        hidden = (hidden + layer.post_feedforward_layernorm(fed)) * layer.layer_scalar
        yield hidden
    yield model.norm(hidden)


def _attention(module: Module, caches: Caches, name: str, rotary: Module, hidden: Tensor) -> Tensor:
    """A layer that borrows writes nothing. It asks for its own name, and gets the owner's slot."""
    slot, by_head = caches.paged(name), (-1, module.head_dim)
    cos, sin = (each[0] for each in rotary(hidden, caches.positions[None], module.layer_type))
    if not module.is_kv_shared_layer:
        keys = module.k_norm(module.k_proj(hidden).unflatten(1, by_head))
        values = module.v_norm(module.v_proj(hidden).unflatten(1, by_head))
        rows = torch.cat([apply_rotary_pos_emb(keys, cos, sin), values], dim=2)
        caches.store.write(slot, rows.flatten(1))
    queries = module.q_norm(module.q_proj(hidden).unflatten(1, by_head))
    queries = apply_rotary_pos_emb(queries, cos, sin)
    attended = caches.store.attend(queries, [Reading(slot)], module.scaling)
    result: Tensor = module.o_proj(attended.flatten(1))
    return result
