"""write, pool, block copies and slot mappings, against the reference."""

import numpy as np
import pytest
import torch
from twins import FLOATS, PAGE_DTYPES, RAGGED, Twins, kv, latent

from multikv_contract import Chunk, Copy, GroupId, Pooling, Step

GATHER = Pooling(1, again=10**18)


@pytest.mark.parametrize("dtype", PAGE_DTYPES)
def test_rows_are_written_byte_for_byte_and_gathered(backend, dtype):
    twins = Twins(
        backend,
        kv(dtype=dtype, heads=3, value_dim=5, row_bytes=96),
        latent(dtype=dtype, dim=70, tokens_per_row=4, page_align=128),
    )
    for _ in twins.steps():
        for name in twins.caches:
            rows = twins.new_rows(name)
            twins.call("pool", twins.slot(name), rows, GATHER, tolerance=0)
            twins.fill(name, rows)
    twins.assert_same_bytes()


@pytest.mark.parametrize("dtype", [*PAGE_DTYPES[1:], "int32", "int64"])
def test_rows_may_come_in_the_dtype_of_the_cache(backend, dtype):
    twins = Twins(backend, kv(dtype=dtype))
    for _ in twins.steps(RAGGED[:2]):
        twins.fill("kv", twins.new_rows("kv").to(getattr(torch, dtype)))
    twins.assert_same_bytes()


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_every_number_and_every_tie_rounds_as_in_torch(backend, dtype):
    narrow = getattr(torch, dtype)
    codes = torch.arange(256**narrow.itemsize).to(getattr(torch, f"int{8 * narrow.itemsize}"))
    exact = codes.view(narrow).float()
    ties = (exact[:-1] / 2 + exact[1:] / 2).nan_to_num(1e30)
    near = [ties.nextafter(torch.tensor(side)) for side in (torch.inf, -torch.inf)]
    beyond = torch.tensor([464, 465, 61440, 65520, 1e9, 3.4e38, torch.inf, 1e-45])
    rows = torch.cat([exact, ties, *near, beyond, -beyond])[None]
    twins = Twins(
        backend,
        latent(dtype=dtype, dim=rows.shape[1], block_tokens=1),
        max_len=2,
        memory_bytes=1 << 21,
    )
    twins.begin({"a": 1})
    twins.store.write(twins.slot("latent"), rows.to(twins.device))
    twins.begin({"a": 1})
    found = twins.store.pool(twins.slot("latent"), rows.to(twins.device), GATHER)[:1]
    expected = rows.to(narrow).float()
    torch.testing.assert_close(found.cpu(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("cache", "ratio", "gates", "overlap", "again"),
    [
        (latent(), 3, 0, False, 5),
        (latent(keep="ring", dim=37), 4, 17, False, 0),
        (latent(keep="ring", dim=68), 4, 34, True, 0),
        (latent(keep="window", span=40), 20, 12, True, 0),
        (latent(tokens_per_row=2), 3, 10, True, 10**6),
        (kv(row_bytes=160), 2, 30, False, 2),
    ],
)
def test_pool(backend, dtype, cache, ratio, gates, overlap, again):
    twins = Twins(backend, type(cache)(**vars(cache) | {"dtype": dtype}))
    pooling = Pooling(ratio, torch.randn(ratio, gates) if gates else None, overlap, again)
    for _ in twins.steps():
        rows = twins.new_rows(cache.name)
        twins.call("pool", twins.slot(cache.name), rows, pooling)
        twins.fill(cache.name, rows)
    twins.assert_same_bytes()


@pytest.mark.parametrize("layout", ["block", "layer", "pools"])
@pytest.mark.parametrize("dim", [17, 1200])
def test_copies_are_made_in_order(backend, layout, dim):
    caches = [latent(name, dim=dim, dtype="uint8", block_tokens=7) for name in "xyz"]
    twins = Twins(backend, *caches, groups=(("x", "y"), ("z",)), layout=layout)
    twins.memory.copy_(twins.expected_memory.random_(256))
    pairs = [(0, 1, 2), (0, 3, 4), (1, 2, 5), (0, 6, 1), (1, 5, 5), (0, 7, 1), (0, 1, 3)]
    copies = [Copy(GroupId(group), source, target) for group, source, target in pairs]
    step = Step([], [], [np.zeros((0, 1), np.int32)] * 2, [np.zeros(0, np.int64)] * 2, copies)
    twins.begin_step(step)
    twins.assert_same_bytes()


def test_slots_are_mapped_on_the_device(triton_backend):
    twins = Twins(triton_backend, kv(), latent(keep="ring"), latent("w", keep="window", span=5))
    allocator = triton_backend.allocator(twins.plan, twins.options)
    crowd = {f"r{number}": 1 + number % 3 for number in range(20)}
    for lengths in (*RAGGED, {"d": 100}, crowd):
        for request in lengths.keys() - twins.requests:
            allocator.admit(request, [0])
        twins.begin(lengths)
        step = allocator.step([Chunk(name, (0,) * count) for name, count in lengths.items()])
        for found, expected in zip(step.slots, twins.step.slots, strict=True):
            assert found.device.type == twins.device
            assert found.tolist() == expected.tolist()
        twins.store.begin(step)
        twins.fill("latent")
    twins.assert_same_bytes()
