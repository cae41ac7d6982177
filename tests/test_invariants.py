from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from multikv_conformance.judges.invariants import check_plan
from multikv_conformance.judges.overlap import first_overlap
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Group, IncompatiblePages, Options, Page, Plan, Topology
from multikv_contract.formats import from_json, to_json
from multikv_optimized import OptimizedBackend
from multikv_reference import ReferenceBackend

OPTIONS = Options(policy="published", layout="block", memory_bytes=768 * 10 + 5, max_len=16)


def page(name, **fields):
    return lambda plan: plan["pages"][name].update(fields)


def group(number, **fields):
    return lambda plan: plan["groups"][number].update(fields)


@pytest.mark.parametrize(
    ("invariant", "subject", "spoil"),
    [
        (1, "b", group(0, caches=["a"])),
        (1, "a", group(1, caches=["s", "a"])),
        (1, "z", group(1, caches=["s", "z"])),
        (1, "s", lambda plan: plan["pages"].pop("s")),
        (2, "a", group(0, keep="window", span=16)),
        (2, "s", group(1, keep="all")),
        (3, "a", group(0, block_tokens=8)),
        (3, "s", page("s", bytes=63)),
        (3, "a", page("a", stride=767)),
        (3, "b", page("b", offset=262)),
        (4, "b", page("b", offset=255)),
        (4, "s", page("s", stride=64)),
        (4, "s", page("s", stride=32)),
        (5, "group 0", group(0, blocks_per_request=3)),
        (5, "pool", lambda plan: plan.update(num_blocks=5)),
        (6, "pool", lambda plan: plan.update(block_bytes=769)),
        (6, "pool", lambda plan: plan.update(capacity_tokens=33)),
        (6, "group 0", group(0, num_blocks=3)),
    ],
)
def test_each_invariant_can_fail(small, invariant, subject, spoil):
    small["caches"][0]["stride_align"] = 16
    topology = from_json(Topology, small)
    plan = to_json(ReferenceBackend().plan(topology, OPTIONS))
    check_plan(topology, OPTIONS, from_json(Plan, plan))
    spoil(plan)
    with pytest.raises(Mismatch) as raised:
        check_plan(topology, OPTIONS, from_json(Plan, plan))
    finding = raised.value.finding
    assert finding.rule.startswith(f"Invariant {invariant}:")
    assert finding.subject == subject or (invariant == 4 and subject in finding.difference)


@settings(max_examples=1500)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 2), st.integers(0, 40), st.sampled_from([12, 8, 6, 0]), st.integers(1, 4)
        ),
        min_size=2,
        max_size=4,
    ),
    st.integers(1, 9),
    st.booleans(),
)
def test_overlap_agrees_with_listing_every_byte(caches, blocks, separate):
    pages = {str(n): Page(offset=o, stride=s, bytes=b) for n, (_, o, s, b) in enumerate(caches)}
    groups = tuple(
        Group(
            caches=tuple(str(n) for n, cache in enumerate(caches) if cache[0] == home),
            keep="all",
            block_tokens=1,
            blocks_per_request=1,
            num_blocks=blocks if separate else None,
        )
        for home in range(3)
    )
    plan = Plan(
        groups=groups, num_blocks=None if separate else blocks, capacity_tokens=0, pages=pages
    )
    spans = [
        (home, block, set(range(offset + block * stride, offset + block * stride + size)))
        for home, offset, stride, size in caches
        for block in range(blocks)
    ]
    clash = any(
        a[2] & b[2] and (separate or a[0] == b[0] or a[1] != b[1])
        for a, b in combinations(spans, 2)
    )
    assert (first_overlap(plan) is not None) == clash


@pytest.mark.parametrize("backend", [ReferenceBackend(), OptimizedBackend()])
def test_vllms_overlapping_plan_is_reproduced_warned_of_and_never_stored(
    backend, multikv, save, small
):
    import torch

    small["caches"][2]["stride_align"] = 96
    small["caches"][:2] = [small["caches"][0] | {"name": name} for name in "ab"]
    topology = from_json(Topology, small)
    options = replace(OPTIONS, policy="vllm", layout="layer")
    plan = backend.plan(topology, options)
    assert (plan.pages["a"].stride, plan.pages["s"].stride) == (256, 288)
    memory = torch.zeros(options.memory_bytes, dtype=torch.uint8, device=backend.device)
    with pytest.raises(IncompatiblePages):
        backend.store(topology, plan, backend.index(topology, plan), memory)
    result = multikv("plan", save("t.json", small), "--policy", "vllm", "--layout", "layer")
    assert result.exit_code == 0
    assert "Warning: no store accepts this plan" in result.output


@pytest.mark.parametrize("backend", [ReferenceBackend(), OptimizedBackend()])
def test_a_page_too_small_for_its_content_is_refused(backend, small):
    small["caches"][0]["page_bytes"] = 255
    with pytest.raises(IncompatiblePages, match="'a'"):
        backend.plan(from_json(Topology, small), OPTIONS)
