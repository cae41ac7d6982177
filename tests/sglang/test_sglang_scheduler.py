"""Errors planted in SGLang's own functions are caught, on workloads that pass without them."""

import inspect
import textwrap
from pkgutil import resolve_name

import pytest

from multikv_conformance.cases.topologies import latent, published, state
from multikv_conformance.measures import memory_for
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Case, Options, Serving, Submit, Tick, Workload
from multikv_reference.plan import plan

STEM = tuple(range(2, 26))
WAIT = [Tick(accept=(1, 0))] * 16
# "d" comes back to the prefix of "a" after two others have filled the pool.
TALK = (
    *(Submit("a", (*STEM, 1), (3,) * 8), *WAIT),
    *(Submit("b", (*STEM, 1, 3, 3, 3, 3, 9), (5,)), *WAIT),
    *(Submit("salted", (*STEM, 1), (4,), salt="x"), *WAIT),
    *(Submit("c", (7,) * 40, (6, 6)), Submit("e", (8,) * 40, (6, 6)), *WAIT),
    Submit("d", (*STEM, 1, 2), (6,)),
)
FULL = latent("attn", 0, dim=8, block_tokens=4, keep="all", dtype="bfloat16")
WINDOW = latent("attn", 1, dim=8, block_tokens=4, keep="window", span=9, dtype="bfloat16")
STATE = state(2, block_tokens=4)


def talk(*caches, drafts=0, **settings):
    topology = published("talk", *([cache] for cache in caches))
    fields = {"policy": "published", "layout": "block", "max_len": 48, "step_tokens": 32}
    fields |= {"prefix_caching": True, "draft_tokens": drafts, "checkpoint_blocks": 1}
    memory = memory_for(plan(topology, Options(memory_bytes=2**30, **fields)), 1)
    workload = Workload(serving=Serving(steps_in_flight=2, settings=settings), actions=TALK)
    return Case(
        topology=topology, options=Options(memory_bytes=memory, **fields), workload=workload
    )


HOSTED = {"hicache_write_policy": "write_back"}
ERRORS = {
    "salt left out of the key": (
        ("mem_cache.radix_cache:RadixKey.from_req", "req.cache_salt,", "None,"),
        talk(FULL),
        "under another identity",
    ),
    "window freed early": (
        ("mem_cache.kv.advance:retire_window_rows", "window=sliding_window_size,", "window=0,"),
        talk(FULL, WINDOW),
        "which it has released",
    ),
    "drafts' slots kept": (
        ("mem_cache.common:_release_overallocated_kv_indices", "start_p < end_p", "False"),
        talk(FULL, drafts=3),
        "leak detected",
    ),
    "state not copied at a hit": (
        (
            "managers.schedule_batch:ScheduleBatch._collect_deferred_mamba_cow_and_clear",
            "if cow_src_tensors else",
            "if False else",
        ),
        talk(FULL, STATE),
        "read block",
    ),
    "state of the wrong draft": (
        (
            "speculative.spec_utils:_verify_commit_step_indices",
            "(accept_lens - 1)",
            "(0 * accept_lens)",
        ),
        talk(FULL, STATE, drafts=1),
        "read block",
    ),
    "evicted before the host has it": (
        (
            "mem_cache.unified_radix_cache:UnifiedRadixCache._count_ready_acks",
            "not ack.finish_event.query()",
            "setattr(ack.finish_event, 'copies', [])",
        ),
        talk(FULL, hicache_write_policy="write_through", hicache_ratio=4.0),
        "read block",
    ),
    "hit cut short": (
        ("managers.req:Req._compute_max_prefix_len", "input_len - 1", "input_len // 2"),
        talk(FULL),
        "hit: expected at least",
    ),
}


def plant(monkeypatch, path, old, new):
    function = resolve_name(f"sglang.srt.{path}")
    function = inspect.unwrap(getattr(function, "__func__", function))
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    module = compile(source.replace(old, new), function.__code__.co_filename, "exec")
    (code,) = (each for each in module.co_consts if inspect.iscode(each))
    monkeypatch.setattr(function, "__code__", code)


@pytest.mark.parametrize(("edit", "case", "words"), ERRORS.values(), ids=ERRORS)
def test_a_planted_error_is_caught(candidate, monkeypatch, edit, case, words):
    assert Trial(case, candidate).run("allocate").seen["hits"]
    plant(monkeypatch, *edit)
    with pytest.raises(Mismatch) as failure:
        Trial(case, candidate).run("allocate")
    assert words in failure.value.finding.difference


def test_a_prefix_comes_back_from_the_host(candidate):
    alone = Trial(talk(FULL), candidate).run("allocate").seen
    hosted = Trial(talk(FULL, **HOSTED, hicache_ratio=4.0), candidate).run("allocate").seen
    assert (alone["copies"], hosted["hits"]) == (0, alone["hits"] + 1)


def test_the_unified_pool_runs_on_its_triton_kernels(candidate):
    seen = Trial(talk(FULL, WINDOW, STATE, triton="unified"), candidate).run("allocate").seen
    assert min(seen["hits"], seen["padded steps"]) > 0  # its pools write over each other's bytes
