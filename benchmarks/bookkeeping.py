"""The planner and the allocator beside vLLM's, and the index beside one a tenth its size."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from benchmarks.timing import Line, Peer, Skipped, Target, race, require_equal
from multikv_contract import (
    Backend,
    BadInput,
    Chunk,
    GroupId,
    KvCache,
    Options,
    Serving,
    Submit,
    Topology,
)
from multikv_models.declare import declare
from multikv_models.miniatures import MINIATURES

_OPTIONS = Options(policy="vllm", layout="block", memory_bytes=1 << 44, max_len=1 << 16)
_STEPS = 8

# The deep miniatures have the real models' layers. These are their real sizes.
_DEEPSEEK = {
    "head_dim": 512,
    "index_head_dim": 128,
    "sliding_window": 128,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
}
_GLM = {"kv_lora_rank": 512, "index_head_dim": 128, "linear_num_heads": 64, "linear_head_dim": 128}


def _topology(miniature: str, sizes: dict[str, Any], times: int = 1) -> Topology:
    config = {k: v for k, v in MINIATURES[miniature].config.items() if v is not None} | sizes
    caches = declare(config, miniature, engine="vllm.cpp").topology.caches
    layers = config["num_hidden_layers"]
    copies = (
        replace(cache, name=f"{copy}.{cache.name}", layer=copy * layers + cache.layer)
        for copy in range(times)
        for cache in caches
    )
    return Topology(name=miniature, caches=tuple(copies))


def _gpt_oss() -> Topology:
    full = KvCache(name="full", layer=0, block_tokens=16, dtype="bfloat16", heads=8, key_dim=64)
    kinds = replace(full, keep="window", span=128), full
    caches = (replace(kinds[layer % 2], name=str(layer), layer=layer) for layer in range(36))
    return Topology(name="gpt-oss-120b", caches=tuple(caches))


def _vllm() -> Any:
    if find_spec("vllm") is None:
        raise Skipped("vLLM is not installed")
    from multikv_conformance.backends.vllm.probe import load_vllm

    try:
        return load_vllm()
    except BadInput as error:
        raise Skipped(error.cause) from None


def plan(backend: Backend) -> Iterator[Line]:
    vllm = _vllm()
    for times, speedup in (1, 10), (10, 25):
        yield from _plan_lines(backend, vllm, _topology("deepseek-deep", _DEEPSEEK, times), speedup)


def _plan_lines(backend: Backend, vllm: Any, topology: Topology, speedup: int) -> list[Line]:
    """vLLM is timed on its own types, without the conversions to and from ours."""
    from multikv_conformance.backends.vllm.plan import layer_config, vllm_plan
    from multikv_conformance.backends.vllm.settings import engine_config

    work = f"Plan, DeepSeek-V4-Flash, {len(topology.caches):,} caches"
    require_equal(work, backend.plan(topology, _OPTIONS), vllm_plan(vllm, topology, _OPTIONS))
    config = engine_config(vllm, _OPTIONS)
    layers = [{cache.name: layer_config(vllm, cache, _OPTIONS) for cache in topology.caches}]

    def theirs() -> None:
        groups = vllm.get_global_kv_cache_groups(config, layers)
        vllm.get_kv_cache_configs(config, layers, [_OPTIONS.memory_bytes], groups)

    peer = Peer(f"vLLM {vllm.version}", theirs, Target(speedup, faster=True))
    builder = {"get_kv_cache_config_builder": lambda _: vllm.DefaultKVCacheConfigBuilder()}
    with patch.dict(vllm.get_kv_cache_configs.__globals__, builder):
        return race(work, lambda: backend.plan(topology, _OPTIONS), peer)


def find(backend: Backend) -> Iterator[Line]:
    large, small = (_topology("deepseek-deep", _DEEPSEEK, times) for times in (10, 1))
    work, calls = f"Find a name among {len(large.caches):,}", len(large.caches)

    def finder(topology: Topology) -> Any:
        index = backend.index(topology, backend.plan(topology, _OPTIONS))
        names = [entry.name for entry in index.entries] * (calls // index.size)
        require_equal(work, [index.entries[index.find(name).value].name for name in names], names)
        return lambda: list(map(index.find, names))

    peer = Peer(f"among {len(small.caches)}", finder(small), Target(1.5))
    yield from race(work, finder(large), peer, calls=calls)


def allocate(backend: Backend) -> Iterator[Line]:
    vllm = _vllm()
    glm = replace(_topology("glm-deep", _GLM), name="GLM-5.3-Flash")
    deepseek = replace(_topology("deepseek-deep", _DEEPSEEK), name="DeepSeek-V4-Flash")
    for topology, caching in (glm, False), (glm, True), (deepseek, True), (_gpt_oss(), True):
        for requests in 256, 2560:
            yield from _allocate_lines(backend, vllm, topology, requests, caching)


def _allocate_lines(
    backend: Backend, vllm: Any, topology: Topology, count: int, caching: bool
) -> list[Line]:
    """Ours also builds the step's tables and slot mappings, which vLLM leaves to its workers."""
    from multikv_conformance.backends.vllm.scheduler import VllmScheduler

    options = replace(_OPTIONS, prefix_caching=caching)
    planned = backend.plan(topology, options)
    planned = replace(planned, num_blocks=count * 128)
    allocator, serving = (
        backend.allocator(planned, options),
        Serving(settings={"retention": "dense"}),
    )
    engine = VllmScheduler(vllm, topology, planned, options, serving)
    manager, requests = engine.real.kv_cache_manager, []

    def advance(request: Any, tokens: int) -> None:
        manager.allocate_slots(request, tokens).get_block_ids(allow_none=True)
        request.num_computed_tokens += tokens
        request.append_output_token_ids(1)

    for number in range(count):
        name, prompt = str(number), (number, *range(200 + number % 64))
        allocator.admit(name, prompt)
        allocator.step([Chunk(name, prompt)])
        engine.submit(Submit(name, prompt, (1,)))
        requests.append(engine.real.requests[name])
        advance(requests[-1], len(prompt))
        requests[-1].status = vllm.RequestStatus.RUNNING
    chunks = [Chunk(request.request_id, (1,)) for request in requests]

    def ours() -> None:
        for _ in range(_STEPS):
            allocator.step(chunks)

    def theirs() -> None:
        for _ in range(_STEPS):
            manager.new_step_starts()
            for request in requests:
                advance(request, 1)

    work = f"Allocator step, {topology.name}, {count:,} requests{', prefix caching' * caching}"
    peer = Peer(f"vLLM {vllm.version}", theirs, Target(7, faster=True))
    lines = race(work, ours, peer, calls=_STEPS)
    paged = [number for number, group in enumerate(planned.groups) if group.keep != "state"]
    require_equal(
        work,
        [len(allocator.block_table(c.request, GroupId(n))) for c in chunks for n in paged],
        [len(manager.get_block_ids(c.request)[n]) for c in chunks for n in paged],
    )
    return lines
