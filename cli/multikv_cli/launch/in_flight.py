"""How many tokens vLLM has in flight, for which every window and chunk keeps room."""

from collections.abc import Mapping
from typing import Any

from multikv_models.families.declared import Declared
from multikv_models.families.gpus import Gpu
from multikv_models.families.release import Release


def default_batch(gpu: Gpu, release: Release) -> tuple[int, int]:
    """`max_num_batched_tokens` and `max_num_seqs` of a server.

    >>> default_batch(Gpu("H100", 90, 80), Release()), default_batch(Gpu("A100", 80, 80), Release())
    ((8192, 1024), (2048, 256))
    """
    if gpu.gib >= 160 and release.has("larger steps from 160 GiB"):
        return 16384, 1024
    slow = gpu.name == "A100" or (gpu.name == "GB10" and release.has("smaller steps on GB10"))
    return (8192, 1024) if gpu.gib >= 70 and not slow else (2048, 256)


def batch_tokens(given: Mapping[str, Any], declared: Declared, max_len: int) -> int:
    """`max_num_batched_tokens`, for a model of `max_len` tokens."""
    if "max_num_batched_tokens" in given:
        return int(given["max_num_batched_tokens"])
    release = declared.serving.release
    tokens, requests = default_batch(declared.serving.gpu, release)
    if given.get("performance_mode") == "throughput":
        tokens, requests = 2 * tokens, 2 * requests
    if not given.get("enable_chunked_prefill", True):
        tokens = max(tokens, max_len)
    if release.has("room for a whole video") and not given.get("language_model_only"):
        tokens = max(tokens, declared.least_batch_tokens)
    return min(tokens, int(given.get("max_num_seqs", requests)) * max_len)


def batches(given: Mapping[str, Any], release: Release, async_by_default: bool) -> int:
    """The steps that count: one on each pipeline stage, and those that are scheduled ahead."""
    stages: int = given.get("pipeline_parallel_size", 1)
    if not release.has("tokens in flight"):
        return 1
    if not given.get("async_scheduling", async_by_default):
        return stages
    if stages > 1 and not release.has("a pipeline one step ahead"):
        return stages
    return stages + int(given.get("async_scheduling_depth", 2)) - 1
