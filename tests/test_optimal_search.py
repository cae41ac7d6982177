"""The optimized backend's search for the policy `optimal`, at and beyond the reference's size."""

import random
from dataclasses import replace

import pytest

from multikv_contract import IncompatiblePages, LatentCache, Options, Topology
from multikv_optimized.optimal import MOST_EXACT_CACHES
from multikv_optimized.plan import plan
from multikv_reference import ReferenceBackend
from multikv_reference.optimal import MOST_CACHES

OPTIONS = Options(policy="optimal", layout="block", memory_bytes=2**50, max_len=131_072)
WINDOW = {"keep": "window", "span": 128}


def topology(*forms):
    """A cache for each form. By default, a page has `dim` bytes for each of 16 tokens."""
    caches = [
        LatentCache(name=f"c{n}", layer=n, **{"dtype": "uint8", "block_tokens": 16} | form)
        for n, form in enumerate(forms)
    ]
    return Topology(name="test", caches=tuple(caches))


def random_topology(seed, size):
    draw = random.Random(seed)
    forms = [
        {"dim": draw.randint(1, 12), "stride_align": draw.choice([1, 1, 1, 48, 64])}
        | draw.choice([{}, {}, WINDOW, {"keep": "ring"}])
        for _ in range(draw.randint(2, 6))
    ]
    return topology(*draw.choices(forms, k=size))


def request_bytes(planned):
    return planned.block_bytes * sum(group.blocks_per_request for group in planned.groups)


def waste(caches, options):
    """The need of each cache comes from the reference's plan with a group for each."""
    apart = replace(caches, groups=tuple((cache.name,) for cache in caches.caches))
    alone = ReferenceBackend().plan(apart, replace(options, policy="published"))
    need = sum(alone.pages[g.caches[0]].bytes * g.blocks_per_request for g in alone.groups)
    return request_bytes(plan(caches, options)) / need


def deepseek_v4_flash():
    quantized = {"dim": 512, "row_bytes": 584}
    compressed = {"block_tokens": 256, "tokens_per_row": 4}
    compressor = {"dtype": "float32", "block_tokens": 4, "keep": "window", "span": 8}
    forms = [
        *43 * [quantized | WINDOW | {"block_tokens": 64}],
        *21 * [quantized | compressed, compressed | {"dim": 132}],
        *21 * [compressor | {"dim": 2048}, compressor | {"dim": 512}],
        *20 * [quantized | compressed | {"tokens_per_row": 128}],
        *20 * [compressor | WINDOW | {"dim": 1024, "block_tokens": 8}],
    ]
    return topology(*[form | {"page_align": 576} for form in forms])


def test_the_search_is_exact_as_far_as_the_reference_goes():
    assert MOST_EXACT_CACHES >= MOST_CACHES


@pytest.mark.parametrize("seed", range(60))
def test_a_small_topology_gets_the_reference_plan(seed):
    caches = random_topology(seed, size=1 + seed % MOST_CACHES)
    options = replace(OPTIONS, max_len=200, step_tokens=16, max_groups=[None, 3, 4, 5][seed % 4])
    assert plan(caches, options) == ReferenceBackend().plan(caches, options)


def test_a_packing_that_largest_first_misses_is_found():
    caches = topology(*[{"dim": dim} for dim in (3, 3, 2, 2, 2, 2)], {"dim": 7} | WINDOW)
    groups = [group.caches for group in plan(caches, OPTIONS).groups]
    assert groups == [("c0", "c2", "c3"), ("c1", "c4", "c5"), ("c6",)]


def test_a_tie_in_waste_goes_to_the_fewest_groups():
    caches = topology(*40 * [{"dim": 4}], *20 * [{"dim": 4} | WINDOW])
    assert [len(group.caches) for group in plan(caches, OPTIONS).groups] == [20, 20, 20]


def test_the_stride_alignment_counts_as_waste():
    forms = [*12 * [{"dim": 1}], {"dim": 1} | WINDOW]
    assert plan(topology(*forms), OPTIONS).block_bytes == 16
    aligned = plan(topology(*[form | {"stride_align": 64} for form in forms]), OPTIONS)
    assert aligned.block_bytes == 64
    assert [len(group.caches) for group in aligned.groups] == [4, 4, 4, 1]


@pytest.mark.parametrize("seed", range(40))
def test_a_large_topology_is_never_worse_than_under_vllm(seed):
    caches = random_topology(seed, size=10 + 3 * seed)
    vllm = ReferenceBackend().plan(caches, replace(OPTIONS, policy="vllm"))
    found = plan(caches, replace(OPTIONS, max_groups=len(vllm.groups)))
    assert len(found.groups) <= len(vllm.groups)
    assert request_bytes(found) <= request_bytes(vllm)

    groups = tuple(group.caches for group in found.groups)
    published = replace(OPTIONS, policy="published")
    assert found == ReferenceBackend().plan(replace(caches, groups=groups), published)
    places = [[int(name[1:]) for name in group] for group in groups]
    assert places == sorted(map(sorted, places))


@pytest.mark.parametrize(("max_groups", "most_waste"), [(5, 1.147), (16, 1.0701), (32, 1.055)])
def test_deepseek_v4_flash_wastes_little(max_groups, most_waste):
    options = replace(OPTIONS, max_groups=max_groups)
    assert len(plan(deepseek_v4_flash(), options).groups) <= max_groups
    assert 1 <= waste(deepseek_v4_flash(), options) <= most_waste


def test_a_search_that_is_cut_short_still_improves_on_vllm():
    caches = topology(*[{"dim": dim} | (WINDOW if dim % 3 else {}) for dim in range(1, 3001)])
    found = plan(caches, replace(OPTIONS, max_groups=64))
    assert len(found.groups) <= 64
    assert request_bytes(found) < request_bytes(plan(caches, replace(OPTIONS, policy="vllm")))


def test_other_layouts_keep_the_groups():
    caches = random_topology(1, size=50)
    by_block, in_pools = plan(caches, OPTIONS), plan(caches, replace(OPTIONS, layout="pools"))
    assert [g.caches for g in in_pools.groups] == [g.caches for g in by_block.groups]


def test_more_buckets_than_max_groups_are_refused():
    with pytest.raises(IncompatiblePages, match=r"max_groups is 3, but .* 4 buckets .*'c0'"):
        plan(deepseek_v4_flash(), replace(OPTIONS, max_groups=3))
