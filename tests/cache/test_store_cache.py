"""`StoreCache` in `generate`, against the same call with transformers' own cache."""

import copy
import gc
import shlex
import sys

import pytest
import torch
from own_configs import miniature_of

from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.faults import faulty_backend
from multikv_contract import (
    BadInput,
    MultikvError,
    OutOfMemory,
    OutOfTurn,
    PoolFull,
    RollbackTooFar,
    TooLong,
    Unsupported,
)
from multikv_models.cache import StoreCache
from multikv_optimized import OptimizedBackend
from multikv_reference import ReferenceBackend

IDS = torch.randint(3, 250, (3, 23), generator=torch.Generator().manual_seed(0))
PADDED = (torch.arange(23) >= torch.tensor([[0], [5], [19]])).long()
SOME = ("gpt_oss", "llama4_text", "gemma4_text", "kimi_linear", "mamba2", "lfm2")


def cache_for(model, backend=None, **options):
    options = {"max_len": 64, "block_tokens": 4} | options
    return StoreCache(model, backend or OptimizedBackend("numba"), **options)


def generate(model, ids, **options):
    torch.manual_seed(0)
    defaults = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6, "pad_token_id": 0}
    fixed = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    output = model.generate(ids, **defaults | options, **fixed)
    return output.sequences, torch.stack(output.logits)


def assert_as_own(model, cache, ids, **options):
    got, expected = generate(model, ids, cache=cache, **options), generate(model, ids, **options)
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)
    return got[0]


@pytest.mark.parametrize("family", SOME)
@pytest.mark.parametrize(
    "options",
    [{"prefill_chunk_size": 7}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 2}],
    ids=["chunked", "sampled", "beams"],
)
def test_a_padded_batch(family, options):
    model = miniature_of(family).model
    assert_as_own(model, cache_for(model), IDS, attention_mask=PADDED, **options)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("family", ["qwen4_text", "deepseek_v32", "jamba"])
def test_the_reference_under_the_older_keyword(family):
    model = miniature_of(family).model
    got = generate(model, IDS, past_key_values=cache_for(model, ReferenceBackend(), layout="pools"))
    torch.testing.assert_close(got, generate(model, IDS), rtol=0, atol=1e-4)


def test_an_engine():
    command = shlex.join([sys.executable, "-m", "multikv_cli", "serve", "--backend", "reference"])
    model, engine = miniature_of("lfm2").model, load_candidate(("--exec", command))
    try:
        assert_as_own(model, cache_for(model, engine.backend), IDS[:2])
    finally:
        engine.close()


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next"])
def test_bfloat16_is_kept_exactly(family):
    model = copy.deepcopy(miniature_of(family).model).bfloat16()
    assert_as_own(model, cache_for(model), IDS)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v32"])
def test_assisted_decoding(family):
    model, assistant = miniature_of(family).model, miniature_of("llama").model
    repeating = IDS[:1, :7].repeat(1, 3)
    for options in ({"assistant_model": assistant}, {"prompt_lookup_num_tokens": 4}):
        assert_as_own(model, cache_for(model), repeating, **options)


def test_assisted_decoding_of_states_is_refused():
    model = miniature_of("lfm2").model
    with pytest.raises(Unsupported, match=r"assisted decoding .* lfm2"):
        generate(model, IDS[:1], cache=cache_for(model), prompt_lookup_num_tokens=4)


@pytest.mark.parametrize(("family", "hit", "kept"), [("gpt_oss", 20, 28), ("qwen3_next", 0, 0)])
def test_prefix_reuse_and_preemption(family, hit, kept):
    model = miniature_of(family).model
    cache = cache_for(model)
    generate(model, IDS[:1], cache=cache)
    prompt = torch.cat([IDS[:1, :21], IDS[1:2, :3]], dim=1)
    assert cache.admit(prompt) == hit
    so_far = assert_as_own(model, cache, prompt)
    cache.preempt()
    with pytest.raises(OutOfTurn, match="resume"):
        generate(model, so_far, cache=cache)
    assert cache.resume() == kept
    assert_as_own(model, cache, so_far)


def test_only_plain_tokens_are_reused():
    model = miniature_of("llama").model
    cache = cache_for(model)
    generate(model, IDS, attention_mask=PADDED, cache=cache)
    assert cache.admit(IDS[1]) == 0
    with pytest.raises(BadInput, match="not the prompt"):
        generate(model, IDS[:1], cache=cache)
    cache.reset()
    embedded = model.get_input_embeddings()(IDS)
    torch.testing.assert_close(
        model(inputs_embeds=embedded, cache=cache).logits, model(IDS).logits, rtol=0, atol=1e-4
    )
    assert cache.admit(IDS[0]) == 0


def test_nothing_is_kept_outside_the_pool():
    pools = []

    class Spied(ReferenceBackend):
        def store(self, topology, plan, index, memory):
            pools.append(memory)
            return super().store(topology, plan, index, memory)

    for family in ("llama", "mamba2"):
        model = miniature_of(family).model
        cache = cache_for(model, Spied())
        model(IDS[:1], cache=cache, use_cache=True)
        pools[-1].fill_(0xFF)
        assert model(IDS[:1, :1], cache=cache, use_cache=True).logits.isnan().all()


@pytest.mark.parametrize("fault", ["F08", "F29"])
def test_a_faulty_backend_shows(fault):
    model = miniature_of("qwen3_next").model
    with pytest.raises((AssertionError, MultikvError), match=r"not (close|equal)|Slot"):
        assert_as_own(model, cache_for(model, faulty_backend(fault)), IDS, prefill_chunk_size=7)


def test_a_full_pool_changes_nothing():
    model = miniature_of("gpt2").model
    with pytest.raises(OutOfMemory):
        cache_for(model, memory_bytes=4096)
    cache = cache_for(model, memory_bytes=20 * 4096)  # a block is 4096 bytes, and 0 is reserved
    with pytest.raises(PoolFull):
        model(IDS.repeat(2, 1), cache=cache)
    model(IDS, cache=cache)
    with pytest.raises(PoolFull):
        model(IDS[:, :2], cache=cache)
    cache.batch_select_indices(torch.tensor([2]))
    assert_as_own(model, cache, torch.cat([IDS[2:], IDS[:1, :2]], dim=1))


def test_misuse_is_refused():
    model = miniature_of("llama").model
    cache = cache_for(model)
    with pytest.raises(OutOfTurn, match="its own model"):
        miniature_of("mixtral").model(IDS, cache=cache)
    with pytest.raises(TooLong):
        generate(model, IDS, cache=cache, max_new_tokens=50)
    with pytest.raises(BadInput, match="has 1 rows, and the cache 3"):
        model(IDS[:1], cache=cache)
    for mask in (PADDED, torch.ones_like(IDS)):
        with pytest.raises(BadInput, match="does not follow the 64 tokens"):
            generate(model, IDS.repeat(1, 2), attention_mask=mask.repeat(1, 2), cache=cache)
    with pytest.raises(RollbackTooFar):
        cache.crop(-1)
    with pytest.raises(Unsupported, match="copied"):
        copy.deepcopy(cache)
    indexed = miniature_of("deepseek_v32").model
    with pytest.raises(Unsupported, match="padded"):
        generate(indexed, IDS, attention_mask=PADDED, cache=cache_for(indexed))


def test_a_pass_that_fails_leaves_no_prefix():
    model = miniature_of("llama").model
    cache = cache_for(model)
    with pytest.raises(IndexError):
        model(torch.cat([IDS[:1], torch.tensor([[999]])], dim=1), cache=cache)
    with pytest.raises(OutOfTurn, match="reset"):
        cache.admit(IDS[0])
    cache.reset()
    assert cache.admit(IDS[0]) == 0
    assert_as_own(model, cache, IDS[:1])


def test_a_dropped_cache_leaves_the_model_as_it_was():
    model = miniature_of.__wrapped__("gemma2").model  # one that no other test has a cache on
    cache = cache_for(model)
    assert model._forward_pre_hooks
    del cache
    gc.collect()
    assert not model._forward_pre_hooks
    assert not model._forward_hooks
