"""The real model runner passes, and a fault in one of its parts is put down to that part."""

import doctest
from dataclasses import replace
from importlib import import_module

import pytest

from multikv_conformance.backends.vllm.device import find
from multikv_conformance.backends.vllm.known import KnownFailure
from multikv_conformance.backends.vllm.model_runner import real_runner
from multikv_conformance.cases.brief import BRIEF
from multikv_conformance.cases.shrink import shrink
from multikv_conformance.cases.topologies import latent, published, state
from multikv_conformance.measures import memory_for
from multikv_conformance.runner.explore import Exploration
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import BadInput, Case, Options, Serving, Submit, Tick, Unsupported, Workload
from multikv_reference.plan import plan

WORKER = "vllm.v1.worker"
TABLES = f"{WORKER}.gpu.block_table:BlockTables"
HYBRID = published(
    "hybrid",
    [latent("attn", 0, dim=8, block_tokens=4, dtype="bfloat16")],
    [state(1, block_tokens=4)],
)
# Drafts are accepted across a block's edge; then a hit inside a block, in a shorter step.
DRAFTED = (
    Submit("a", (1, 2, 3, 4, 5, 6, 7), (8, 9, 8, 9, 8, 9)),
    *(Tick(accept=(right,)) for right in (0, 2, 1, 0, 0)),
    Submit("b", (1, 2, 3, 4, 5, 6, 9, 9, 9), (7,)),
)


def trial(candidate, actions=DRAFTED, drafts=2, caching=True, **settings):
    options = Options(
        policy="published",
        layout="block",
        memory_bytes=2**30,
        max_len=16,
        step_tokens=16,
        prefix_caching=caching,
        draft_tokens=drafts,
    )
    options = replace(options, memory_bytes=memory_for(plan(HYBRID, options), 2))
    serving = Serving(settings={"worker": "real", "half_match_unit": True} | settings)
    workload = Workload(serving=serving, actions=actions)
    return Trial(Case(topology=HYBRID, options=options, workload=workload), candidate)


def failure(run):
    with pytest.raises(Mismatch) as raised:
        run.run("allocate")
    finding = raised.value.finding
    return finding.checker, " ".join((finding.difference, *finding.changes))


def wrap(monkeypatch, path, method, change):
    """`change` gets the real method, and its arguments."""
    real = getattr(find(path), method)
    monkeypatch.setattr(find(path), method, lambda *given, **named: change(real, *given, **named))


@pytest.mark.parametrize(
    "settings",
    [
        {"split_blocks": True, "dummy_batches": True, "state_tiles": 2},
        {"kv_layout": "BLHNC", "split_blocks": True, "padded_pages": True, "graphs": "full"},
        {"state_builder": "mamba2", "conv_layout": "DS", "graphs": "none"},
    ],
)
def test_it_passes_with_hits_drafts_zeroing_and_copies(vllm_candidate, settings):
    seen = trial(vllm_candidate, **settings).run("allocate").seen
    assert [name for name in ("hits", "rejected drafts", "zeroed blocks") if not seen[name]] == []
    assert seen["copies"] > 3


def test_stale_slots_in_padding_are_found_and_shrunk(vllm_candidate, monkeypatch):
    def unpadded(real, tables, mapping, starts, *others, **named):
        stale = tables.slot_mappings[:, starts[-1] :].clone()
        slots = real(tables, mapping, starts, *others, **named)
        tables.slot_mappings[:, starts[-1] :] = stale
        return slots

    wrap(monkeypatch, TABLES, "compute_slot_mappings", unpadded)
    actions = Submit("a", (1, 2, 3, 4), (5, 6)), Tick(), Submit("b", (7, 8), (9,))
    run = trial(vllm_candidate, actions, drafts=0, caching=False, padded_pages=True)
    with pytest.raises(Mismatch) as raised:
        run.run("allocate")
    smallest = shrink(raised.value, run.failure_of)
    assert smallest.finding.difference.startswith("padding overwrites")
    assert "compute_slot_mappings gives a padding token" in smallest.finding.changes[0]
    assert smallest.case.workload.serving.settings == {"worker": "real"}


def test_a_first_chunk_that_reads_a_recycled_state(vllm_candidate, monkeypatch):
    def as_decodes(real, builder, prefix, batch, *others, **named):
        return real(builder, prefix, batch.replace(is_prefilling=None), *others, **named)

    builder = "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder"
    wrap(monkeypatch, builder, "build", as_decodes)
    actions = Submit("a", (1, 2), (3,)), Tick(), Tick(), Submit("b", (4,), (5,))
    _, words = failure(trial(vllm_candidate, actions, drafts=0, caching=False))
    assert "GDNAttentionMetadataBuilder.build lets b, from token 0" in words


def test_a_replayed_graph_reads_the_buffers_of_its_capture(vllm_candidate, monkeypatch):
    builder = find("vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder")
    monkeypatch.setattr(builder, "_stage_spec_decode", lambda *_: False)
    assert "GDNAttentionMetadataBuilder.build" in failure(trial(vllm_candidate))[1]
    assert trial(vllm_candidate, graphs="none").run("allocate").seen["steps"]


def test_a_dummy_batch_with_stale_tables(vllm_candidate, monkeypatch):
    def stale(tables, requests):
        return tuple(table[:requests] for table in tables.input_block_tables)

    monkeypatch.setattr(find(TABLES), "get_dummy_block_tables", stale)
    _, words = failure(trial(vllm_candidate, caching=False, dummy_batches=True))
    assert "get_dummy_block_tables lets a row of no request write" in words


@pytest.mark.parametrize(
    ("blocks", "words"),
    [
        (lambda given: given[1:], "fails to zero block"),
        (lambda given: [*given, 1], "should not zero block 1"),
        (lambda given: [10**6], "writes an address in no tensor"),
    ],
)
def test_missing_stray_and_wild_zeroing(vllm_candidate, monkeypatch, blocks, words):
    zeroer = f"{WORKER}.utils:KVBlockZeroer"
    wrap(monkeypatch, zeroer, "zero_block_ids", lambda real, own, given: real(own, blocks(given)))
    assert words in failure(trial(vllm_candidate))[1]


def test_a_copy_of_one_layer(vllm_candidate, monkeypatch):
    def first_layer(real, caches, *others):
        return real(caches[:1], *others)

    wrap(monkeypatch, f"{WORKER}.gpu.model_runner", "copy_kv_cache_blocks_inplace", first_layer)
    checker, words = failure(trial(vllm_candidate))
    assert checker == "reads"
    assert "copy_kv_cache_blocks_inplace copies a part of block" in words


def test_a_convolution_state_that_is_not_shifted(vllm_candidate, monkeypatch):
    def as_recurrent(real, context, *given):
        real(context, *given)
        context.state_inner_sizes *= context.state_conv_widths.clamp(min=1)
        context.state_conv_widths.zero_()

    context = f"{WORKER}.mamba_utils:MambaSpecDecodeGPUContext"
    wrap(monkeypatch, context, "initialize_from_forward_context", as_recurrent)
    assert "leaves the convolution window" in failure(trial(vllm_candidate))[1]


@pytest.mark.parametrize("name", ["_init_kv_zero_meta", "capture_model"])
def test_a_runner_that_does_not_fit_is_a_skip(vllm_candidate, monkeypatch, name):
    monkeypatch.delattr(find(f"{WORKER}.gpu.model_runner:GPUModelRunner"), name)
    with pytest.raises(Unsupported, match=f"does not fit the adapter: .*{name}"):
        trial(vllm_candidate).run("allocate")


def test_a_setting_with_another_value_is_refused(vllm_candidate):
    with pytest.raises((BadInput, Mismatch), match=r"settings\.conv_layout.*one of SD, DS"):
        trial(vllm_candidate, conv_layout="sd").run("allocate")


def test_large_blocks_meet_the_known_wrap(vllm_candidate):
    try:
        notes = Exploration(vllm_candidate, "exact", 0).slow_workloads(*BRIEF["large-slots"])
        reasons = set(notes.skipped)
    except Unsupported as skip:
        reasons = {str(skip)}
    assert reasons == {str(KnownFailure("slots-wrap"))}


def test_a_vllm_with_the_older_cache_types_is_a_skip(vllm_candidate, monkeypatch):
    monkeypatch.setattr(vllm_candidate.backend.part._vllm, "plans", False)
    serving = Serving(settings={"worker": "real"})
    with pytest.raises(Unsupported, match="lacks KVCacheLayerConfig"):
        real_runner(vllm_candidate.backend.part._vllm, None, None, None, serving, [])


@pytest.mark.parametrize("module", ["passes", "real", "states"])
def test_the_examples_in_modules_that_need_vllm(real_vllm, module):
    failed, tried = doctest.testmod(import_module(f"{real_runner.__module__}.{module}"))
    assert (failed, tried > 0) == (0, True)
