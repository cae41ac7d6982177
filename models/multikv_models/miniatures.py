"""The miniatures: models small enough for a laptop, with the cache structure of the real ones.

Their geometry is awkward on purpose. Block sizes differ between groups, pages and strides are
padded, and a sequence outgrows every window, top-k and block. Nothing here imports torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from multikv_contract import Cache, LatentCache, StateCache, Topology
from multikv_models.declare import declare
from multikv_reference.sizes import content_bytes

VOCABULARY = 256
RATIO = 4
TOP_ROWS = 4

# Every expert is always chosen, so that rounding can never flip a router.
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "moe_intermediate_size": 16,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 128,
    "pad_token_id": None,
}


def _hybrid_layers(layers: int) -> list[str]:
    return ["indexed_attention" if i % 4 == 3 else "linear_attention" for i in range(layers)]


def _glm(layers: int) -> dict[str, Any]:
    return _SHARED | {
        "model_type": "glm5_next_text",
        "num_hidden_layers": layers,
        "layer_types": _hybrid_layers(layers),
        "indexer_types": ["full"] * layers,
        "mlp_layer_types": ["dense"] * 3 + ["sparse"] * (layers - 3),
        "intermediate_size": 32,
        "n_routed_experts": 2,
        "num_key_value_heads": 4,
        "q_lora_rank": 24,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 0,
        "v_head_dim": 10,
        "index_n_heads": 32,
        "index_head_dim": 8,
        "index_kpool": RATIO,
        "index_topk": TOP_ROWS * RATIO,
        "linear_num_heads": 2,
        "linear_head_dim": 16,
        "linear_conv_kernel_dim": 4,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
    }


def _qwen(layers: int) -> dict[str, Any]:
    return _SHARED | {
        "model_type": "qwen4_exp_text",
        "num_hidden_layers": layers,
        "layer_types": _hybrid_layers(layers),
        "num_experts": 2,
        "shared_expert_intermediate_size": 16,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1],
        },
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 12,
        "indexer_compress_ratio": RATIO,
        "indexer_budget": TOP_ROWS * RATIO,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 12,
        "linear_conv_kernel_dim": 4,
        "output_gate_type": "sigmoid",
        "hc_count": 2,
        "hc_lowrank": 8,
        "ple_layer_ids": [2],
        "ple_embed_dim": 16,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 50,
        "eos_token_id": 7,
    }


def _deepseek(plain: int, compressed: int) -> dict[str, Any]:
    sparse, heavy = "compressed_sparse_attention", "heavily_compressed_attention"
    kinds = ["sliding_attention"] * plain + [(sparse, heavy)[i % 2] for i in range(compressed)]
    return _SHARED | {
        "model_type": "deepseek_v4",
        "num_hidden_layers": len(kinds),
        "layer_types": kinds,
        "mlp_layer_types": ["hash_moe"] + ["moe"] * (len(kinds) - 1),
        "compress_rates": {sparse: RATIO, heavy: 16},
        "sliding_window": 12,
        "n_routed_experts": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "partial_rotary_factor": 0.25,
        "rope_theta": 100.0,
        "compress_rope_theta": 400.0,
        "q_lora_rank": 24,
        "o_groups": 2,
        "o_lora_rank": 16,
        "index_n_heads": 32,
        "index_head_dim": 8,
        "index_topk": TOP_ROWS,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
    }


def _gemma() -> dict[str, Any]:
    """Each borrower has a second cache of its shape to be confused with.

    The number of KV heads differs from the number of query heads that share one.
    """
    return {
        "model_type": "gemma4_text",
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 32,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 128,
        "pad_token_id": None,
        "tie_word_embeddings": False,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "num_kv_shared_layers": 2,
        "sliding_window": 7,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "global_head_dim": 12,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 400.0,
                "partial_rotary_factor": 0.5,
            },
        },
    }


@dataclass(frozen=True, eq=False)
class Miniature:
    """`blocks` gives each published group its block size. `seed` fixes the weights.

    Unless it `stands_for_family`, a user's config of its family gets a miniature of its own.
    """

    name: str
    config: Mapping[str, Any]
    blocks: tuple[int, ...]
    deep: bool = False
    ring: bool = False
    seed: int = 0
    stands_for_family: bool = True

    @cached_property
    def topology(self) -> Topology:
        """The family's own caches and groups, in float32 and in awkward sizes."""
        config = {key: value for key, value in self.config.items() if value is not None}
        declared = declare(config, self.name, engine="vllm.cpp", kv_dtype="float32").topology
        if self.ring:
            declared = _with_ring(declared, config)
        assert declared.groups is not None
        homes = {name: group for group, names in enumerate(declared.groups) for name in names}
        caches = [awkward(cache, self.blocks[homes[cache.name]]) for cache in declared.caches]
        return replace(declared, caches=tuple(caches))


def awkward(cache: Cache, block_tokens: int) -> Cache:
    """The cache in blocks of this size, with a padded stride, and a padded page unless it is kv."""
    cache = replace(cache, block_tokens=block_tokens, stride_align=16)
    if isinstance(cache, StateCache):
        return replace(cache, page_bytes=content_bytes(cache) + 40)
    return replace(cache, page_align=72) if isinstance(cache, LatentCache) else cache


def _with_ring(topology: Topology, config: Mapping[str, Any]) -> Topology:
    """Pooled indexer rows and a ring of raw ones, as vLLM keeps them, in a fourth group."""
    pooled_dim = config.get("index_head_dim") or config["indexer_head_dim"]
    caches: list[Cache] = []
    rings = []
    for cache in topology.caches:
        if isinstance(cache, LatentCache) and cache.name.endswith(".indexer.k_cache"):
            rings.append(cache.name.replace("k_cache", "tail_cache"))
            caches.append(replace(cache, dim=pooled_dim, tokens_per_row=RATIO))
            caches.append(replace(cache, name=rings[-1], keep="ring"))
        else:
            caches.append(cache)
    return replace(topology, caches=tuple(caches), groups=(*(topology.groups or ()), tuple(rings)))


_DEEPSEEK_BLOCKS = (8, 16, 16, 8, 4, 2, 8)
MINIATURES = {
    miniature.name: miniature
    for miniature in (
        Miniature("glm-miniature", _glm(4), (6, 12, 4)),
        Miniature("qwen-miniature", _qwen(4), (4, 12, 6)),
        Miniature("deepseek-miniature", _deepseek(1, 2), _DEEPSEEK_BLOCKS),
        Miniature("glm-ring", _glm(4), (6, 4, 12, 6), ring=True),
        Miniature("qwen-ring", _qwen(4), (3, 6, 4, 12), ring=True),
        Miniature("glm-deep", _glm(45), (6, 12, 4), deep=True),
        Miniature("qwen-deep", _qwen(48), (4, 12, 6), deep=True),
        Miniature("deepseek-deep", _deepseek(2, 41), _DEEPSEEK_BLOCKS, deep=True),
        Miniature("gemma-miniature", _gemma(), (4, 6), stands_for_family=False),
    )
}
