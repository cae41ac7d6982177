"""The adapter shows vLLM's hits, follows its scheduler, and hides none of its faults."""

import ast
import sys
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

from multikv_conformance.backends.vllm.engine import Engine
from multikv_conformance.backends.vllm.split import prefill_stop
from multikv_conformance.runner.named import Named
from multikv_conformance.trace.driver import Driver
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Group, Options, Plan
from multikv_models.miniatures import MINIATURES


def trial(candidate, miniature, scenario):
    return Named(MINIATURES[miniature].topology, scenario=scenario).trial(candidate)


@pytest.mark.parametrize("miniature", ["glm-miniature", "qwen-ring", "deepseek-miniature"])
def test_hits_equal_the_references(vllm_candidate, miniature, monkeypatch):
    """The judge leaves hits on states to the allocator, so this pins them."""
    hits, record = [], Driver.record
    run = trial(vllm_candidate, miniature, "prefix-hit")
    lockstep = run.lockstep()

    def recording(driver, answer):
        if "hit" in answer.outcome:
            hits.append((driver is lockstep.reference, answer.outcome["hit"]))
        record(driver, answer)

    monkeypatch.setattr(Driver, "record", recording)
    for event in run.case.events:
        list(lockstep.apply(event))
    expected = [hit for is_reference, hit in hits if is_reference]
    assert [hit for is_reference, hit in hits if not is_reference] == expected
    assert max(expected) > 0


def eager_window(self, computed):
    return max(0, computed - self.num_retained_tokens + self.block_size)


def no_hit(self, request, bound=None):
    return self.empty_kv_cache_blocks, 0, 0


def nothing(*arguments):
    return None


@pytest.mark.parametrize(
    ("owner", "method", "fault", "miniature", "scenario", "finding"),
    [
        ("SlidingWindowManager", "get_num_skipped_tokens", eager_window,
         "deepseek-miniature", "decode", "never written"),
        ("KVCacheManager", "get_computed_blocks", no_hit,
         "deepseek-miniature", "prefix-hit", "hit: expected 32, got 0"),
        ("KVCacheManager", "free", nothing, "glm-miniature", "decode", "free blocks"),
        ("MambaManager", "remove_skipped_blocks", nothing, "glm-ring", "eviction", "at most"),
        ("FullAttentionManager", "_apply_cow", nothing,
         "glm-miniature", "preemption", "event"),
    ],
)  # fmt: skip
def test_a_fault_in_vllm_is_caught(
    real_vllm, vllm_candidate, monkeypatch, owner, method, fault, miniature, scenario, finding
):
    run = trial(vllm_candidate, miniature, scenario)
    run.run("allocate")
    monkeypatch.setattr(getattr(real_vllm, owner), method, fault)
    with pytest.raises(Mismatch, match=finding):
        run.run("allocate")


def schedulers_split():
    """vLLM's own method, taken from its source, since its module imports the whole engine."""
    path = Path(sys.modules["vllm"].__file__).parent / "v1/core/sched/scheduler.py"
    name = "_mamba_block_aligned_split"
    (method,) = (n for n in ast.walk(ast.parse(path.read_text())) if getattr(n, "name", "") == name)
    scope = vars(sys.modules["vllm.v1.kv_cache_interface"]) | {"Request": object}
    exec(compile(ast.Module([method], []), str(path), "exec"), scope)
    return scope[name]


@pytest.mark.parametrize(("pages", "state"), [((4,), 4), ((8,), 4), ((4, 6), 12), ((6,), 4)])
@pytest.mark.parametrize("checkpoints", [0, 1])
def test_prefills_stop_where_the_scheduler_stops_them(real_vllm, pages, state, checkpoints):
    kept = [*(("all", size) for size in pages), ("state", state)]
    groups = tuple(
        Group(caches=(f"c{number}",), keep=keep, block_tokens=size, blocks_per_request=8)
        for number, (keep, size) in enumerate(kept)
    )
    options = Options(
        policy="vllm",
        layout="block",
        memory_bytes=1,
        max_len=32,
        prefix_caching=True,
        checkpoint_blocks=checkpoints,
    )
    plan = Plan(groups=groups, block_bytes=1, num_blocks=40, capacity_tokens=32, pages={})
    engine, split = Engine(real_vllm, plan, options), schedulers_split()
    scheduler = SimpleNamespace(
        cache_config=SimpleNamespace(block_size=engine.split_grid),
        scheduler_config=SimpleNamespace(long_prefill_token_threshold=0),
        block_size=engine.blocks.coordinator.scheduler_block_size,
        hash_block_size=engine.hash_block,
        num_hash_lookahead_tokens=0,
        mamba_partial_cache_hit=engine.partial_hits,
        mamba_shared_prefix_checkpoint=False,
        mamba_has_prefill_checkpoint_blocks=bool(checkpoints),
        mamba_prefill_checkpoint_alignment=1,
    )
    for prompt, outputs, junction in product(range(1, 27), (0, 1, 6), (0, 10)):
        request = engine.request("r", (1,) * (prompt + outputs), prompt)
        request.shared_prefix_boundary = junction
        for start in range(prompt + outputs):
            request.num_computed_tokens = start
            for end in range(start + 1, prompt + outputs + 1):
                scheduler.max_num_scheduled_tokens = end - start
                expected = start + split(scheduler, request, end - start)
                got = prefill_stop(engine, request, start, end)
                assert got == expected, (prompt, outputs, junction, start, end)
