"""Real geometries, against what the engines declare and log.

The `vllm` figures come from vLLM 0.35.0's own model classes, built without weights for an H100.
"""

import re
from collections import Counter

import geometry
import pytest

from multikv_contract import Options
from multikv_models.declare import declare
from multikv_reference import ReferenceBackend
from multikv_reference.sizes import page_bytes


def summary(caches):
    """How many caches have each name (with N for the layer), block size and page size."""
    return Counter(
        (
            re.sub(r"^.*?layers\.\d+", "draft" if c.draft else "N", c.name),
            c.block_tokens,
            page_bytes(c),
        )
        for c in caches
    )


def vllm_plan(declaration, layout, memory_bytes, max_len, draft_tokens=0):
    options = Options(
        policy="vllm",
        layout=layout,
        memory_bytes=memory_bytes,
        max_len=max_len,
        prefix_caching=True,
        draft_tokens=draft_tokens,
        checkpoint_blocks=declaration.checkpoint_blocks,
    )
    return ReferenceBackend().plan(declaration.topology, options)


@pytest.mark.parametrize(
    ("config", "tp", "drafts", "max_len", "gib", "block", "capacity"),
    [
        (geometry.QWEN_35B, 1, 0, 131072, 6.01, 2096, 569_878),
        (geometry.QWEN_35B, 1, 0, 131072, 5.98, 2096, 567_978),
        (geometry.QWEN_27B, 2, 0, 131072, 4.99, 1568, 302_921),
        (geometry.QWEN_27B, 2, 3, 262144, 5.33, 1600, 300_220),
        (geometry.QWEN_27B, 2, 3, 262144, 11.051, 1600, 623_873),
    ],
)
def test_capacities_of_public_start_up_logs(config, tp, drafts, max_len, gib, block, capacity):
    logged = {"kv_dtype": "fp8", "prefix_caching": True, "vllm_version": "0.27.1"}
    declaration = declare(config, "qwen", tp=tp, draft_tokens=drafts, **logged)
    plan = vllm_plan(declaration, "layer", int(gib * 2**30), max_len, drafts)
    assert {group.block_tokens for group in plan.groups} == {block}
    assert plan.capacity_tokens == capacity


FP8_DRAFTS = {"tp": 2, "kv_dtype": "fp8", "draft_tokens": 3}
VLLM = {
    "gpt-oss": (
        geometry.GPT_OSS_20B,
        {"tp": 2, "kv_dtype": "fp8"},
        0,
        [("N.attn.attn", 24, 64, 32768)],
    ),
    "gemma": (
        geometry.GEMMA_26B,
        {},
        0,
        [("N.self_attn.attn", 25, 64, 524288), ("N.self_attn.attn", 5, 64, 262144)],
    ),
    "llama-4": (geometry.LLAMA_4_SCOUT, {}, 0, [("N.self_attn.attn", 48, 64, 262144)]),
    "mimo": (
        geometry.MIMO_FLASH,
        {"tp": 2, "draft_tokens": 2},
        0,
        [
            ("N.self_attn.attn", 9, 64, 81920),
            ("N.self_attn.attn", 39, 64, 163840),
            ("draft.self_attn.attn", 1, 64, 163840),
        ],
    ),
    "qwen-35b": (
        geometry.QWEN_35B,
        {"kv_dtype": "fp8"},
        1,
        [("N.linear_attn", 30, 2112, 2162688), ("N.self_attn.attn", 10, 2112, 2162688)],
    ),
    "qwen-flash-next": (
        geometry.QWEN_FLASH_NEXT,
        FP8_DRAFTS,
        1,
        [
            ("N.linear_attn", 36, 3200, 1638400),
            ("N.ple", 1, 3200, 12 * 10240 * 2),  # unpadded, so that it groups apart
            ("N.self_attn.indexer.raw_key_cache", 12, 8, 2240),
            ("N.self_attn.indexer.compressed_key_cache", 12, 3200, 204800),
            ("N.self_attn.attn", 12, 3200, 1638400),
            ("draft.self_attn.indexer.raw_key_cache", 1, 8, 2240),
            ("draft.self_attn.indexer.compressed_key_cache", 1, 3200, 204800),
            ("draft.self_attn.attn", 1, 3200, 1638400),
        ],
    ),
    "glm-5.2": (
        geometry.GLM_5_2,
        FP8_DRAFTS,
        0,
        [
            ("N.self_attn.indexer.k_cache", 21, 64, 8448),
            ("N.self_attn.attn", 78, 64, 41984),
            ("draft.self_attn.indexer.k_cache", 1, 64, 8448),
            ("draft.self_attn.attn", 1, 64, 41984),
        ],
    ),
    "glm-5.3-flash": (
        geometry.GLM_5_3_FLASH,
        {},
        1,
        [
            ("N.self_attn", 34, 4352, 4456448),
            ("N.self_attn.indexer.k_cache", 11, 4352, 143616),
            ("N.self_attn.indexer.tail_cache", 11, 4, 2048),
            ("N.self_attn.attn", 11, 4352, 4456448),
        ],
    ),
    "deepseek-v3": (
        geometry.DEEPSEEK_V3,
        {"kv_dtype": "fp8", "draft_tokens": 1},
        0,
        [("N.self_attn.attn", 61, 64, 36864), ("draft.self_attn.attn", 1, 64, 36864)],
    ),
    "deepseek-v4-flash": (
        geometry.DEEPSEEK_V4_FLASH,
        FP8_DRAFTS,
        0,
        [
            ("N.attn.swa_cache", 43, 64, 37440),
            ("N.attn.indexer.k_cache", 21, 256, 8640),
            ("N.attn.indexer.compressor.state_cache", 21, 4, 8640),
            ("N.attn", 21, 256, 37440),
            ("N.attn.compressor.state_cache", 21, 4, 32832),
            ("N.attn", 20, 256, 1728),
            ("N.attn.compressor.state_cache", 20, 8, 32832),
            ("draft.attn.swa_cache", 1, 64, 37440),
        ],
    ),
    "kimi-k3": (
        geometry.KIMI_K3,
        {"tp": 2, "kv_dtype": "fp8"},
        1,
        [("N.self_attn", 93, 5760, 3317760)],
    ),
    "nemotron-nano": (
        geometry.NEMOTRON_NANO | geometry.ONE_DRAFT | {"mtp_hybrid_override_pattern": "*E"},
        FP8_DRAFTS,
        1,
        [
            ("N.mixer", 23, 4288, 1097728),
            ("N.mixer.attn", 6, 4288, 1097728),
            ("draft.mixer.attn", 1, 4288, 1097728),
        ],
    ),
}


@pytest.mark.parametrize(("config", "options", "checkpoints", "rows"), VLLM.values(), ids=VLLM)
def test_caches_are_vllms(config, options, checkpoints, rows):
    declaration = declare(config, "model", **options)
    found = summary(declaration.topology.caches)
    assert [(name, count, *sizes) for (name, *sizes), count in found.items()] == rows
    assert declaration.checkpoint_blocks == checkpoints
    assert declaration.topology.groups is None


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (geometry.QWEN_FLASH_NEXT, [12, 12, 12, 1, 12, 24]),
        (geometry.GLM_5_3_FLASH, [9, 9, 8, 8, 22, 11]),
        (geometry.KIMI_K3, [23, 23, 23, 24]),
    ],
)
def test_groups_are_vllms(config, sizes):
    plan = vllm_plan(declare(config, "model"), "block", 2**36, 4096)
    assert [len(group.caches) for group in plan.groups] == sizes


def test_a_sparse_deepseek_layer_declares_its_indexer_first_in_vllm():
    caches = declare(geometry.DEEPSEEK_V4_FLASH, "model").topology.caches
    assert [cache.name.removeprefix("model.layers.2.attn") for cache in caches[2:7]] == [
        ".indexer.k_cache",
        ".indexer.compressor.state_cache",
        ".swa_cache",
        "",
        ".compressor.state_cache",
    ]


PUBLISHED = {
    "glm-5.3-flash": (
        geometry.GLM_5_3_FLASH,
        [
            ("N.self_attn.attn", 11, 64, 64 * 512 * 2),
            ("N.linear_attn", 34, 64, 24576 * 3 * 2 + 64 * 128 * 128 * 4),
            ("N.self_attn.indexer.k_cache", 11, 64, 64 * 257 * 2),
        ],
    ),
    "qwen-flash-next": (
        geometry.QWEN_FLASH_NEXT,
        [
            ("N.self_attn.attn", 12, 16, 16 * 2 * 512 * 2),
            ("N.linear_attn", 36, 16, 10240 * (3 + 9) * 2 + 48 * 128 * 128 * 4 + 2 * 8),
            ("N.self_attn.indexer.k_cache", 12, 16, 16 * 128 * 2),
        ],
    ),
    "deepseek-v4-flash": (
        geometry.DEEPSEEK_V4_FLASH,
        [
            ("N.attn", 21, 256, 37440),
            ("N.attn", 20, 256, 1728),
            ("N.attn.indexer.k_cache", 21, 256, 8640),
            ("N.attn.swa_cache", 43, 64, 37440),
            ("N.attn.compressor.state_cache", 21, 4, 32832),
            ("N.attn.indexer.compressor.state_cache", 21, 4, 8640),
            ("N.attn.compressor.state_cache", 20, 8, 32832),
        ],
    ),
    "one-for-each-shape": (
        geometry.GPT_OSS_20B,
        [("N.attn.attn", 12, 64, 131072), ("N.attn.attn", 12, 64, 131072)],
    ),
}


@pytest.mark.parametrize(("config", "rows"), PUBLISHED.values(), ids=PUBLISHED)
def test_published_groups(config, rows):
    topology = declare(config, "model", engine="vllm.cpp").topology
    caches = {cache.name: cache for cache in topology.caches}
    groups = [summary(caches[name] for name in group) for group in topology.groups]
    found = [(name, count, *sizes) for group in groups for (name, *sizes), count in group.items()]
    assert (found, len(groups)) == (rows, len(rows))


def test_gemma_borrows_from_the_last_owner_of_its_type():
    config = {"text_config": geometry.GEMMA_26B | {"num_kv_shared_layers": 12}}
    topology = declare(config, "gemma").topology
    name = "language_model.model.layers.{}.self_attn.attn".format
    assert len(topology.caches) == 18
    assert topology.borrows == {name(n): name(17 if n % 6 == 5 else 16) for n in range(18, 30)}


def test_a_shared_indexer_is_the_last_one_before_it():
    borrows = declare(geometry.GLM_5_2, "glm").topology.borrows
    name = "model.layers.{}.self_attn.indexer.k_cache".format
    assert borrows == {name(n): name(n - (n - 2) % 4) for n in range(3, 78) if n % 4 != 2}


def test_only_vllm_cpp_shares_a_glm_flash_indexer():
    config = geometry.GLM_5_3_FLASH | {"index_topk_pattern": "F" * 7 + "S" + "F" * 37}
    name = "model.layers.{}.self_attn.indexer.k_cache".format
    assert declare(config, "glm", engine="vllm.cpp").topology.borrows == {name(7): name(3)}
    assert name(7) in {cache.name for cache in declare(config, "glm").topology.caches}


def test_llama_nemotron_layers_have_their_own_heads_or_none():
    layers = [{"n_heads_in_group": 8}, {"no_op": True}, {"n_heads_in_group": 32}]
    blocks = [{"attention": attention} for attention in layers]
    config = geometry.model("nemotron-nas", 3, 64, 4096, hidden_size=8192, block_configs=blocks)
    caches = declare(config, "nas", tp=4).topology.caches
    assert [(c.layer, c.heads, c.key_dim) for c in caches] == [(0, 2, 128), (2, 1, 128)]
