"""select and attend, against the reference."""

import pytest
import torch
from twins import PAGE_DTYPES, Twins, agree, kv, latent, moved

from multikv_contract import Pooled, Reading, Selection

LONG = ({"a": 560, "b": 3}, {"a": 1, "b": 1})


def small_integers(*shape):
    return torch.randint(-2, 3, shape).float()


@pytest.mark.parametrize("dtype", PAGE_DTYPES)
@pytest.mark.parametrize("dim", [17, 32])
def test_attend_reads_every_dtype(backend, dtype, dim):
    twins = Twins(backend, kv(dtype=dtype, key_dim=dim))
    for tokens in twins.steps():
        twins.fill("kv")
        twins.call("attend", torch.randn(tokens, 6, dim), [Reading(twins.slot("kv"))], 0.2)


@pytest.mark.parametrize(
    ("cache", "heads", "value_dim"),
    [
        (kv(heads=1, key_dim=24, value_dim=40), 1, None),
        (kv(heads=3, key_dim=48, value_dim=16, row_bytes=272), 3, None),
        (kv(keep="window", span=5), 4, None),
        (kv(keep="window", span=1), 2, None),
        (kv(keep="chunk", span=9), 10, None),
        (latent(), 64, None),
        (latent(dim=80, dtype="bfloat16"), 5, 64),
        (latent(dim=80), 5, 7),
        (latent(dim=200), 2, 130),
        (kv(heads=1, key_dim=192, value_dim=128), 2, None),
        (latent(tokens_per_row=4), 3, 17),
        (latent(tokens_per_row=4, keep="window", span=3), 3, None),
        (latent(tokens_per_row=2, keep="chunk", span=7), 3, None),
    ],
)
def test_attend(backend, cache, heads, value_dim):
    twins = Twins(backend, cache)
    dim = cache.dim if cache.kind == "latent" else cache.key_dim
    for tokens in twins.steps():
        twins.fill(cache.name)
        readings, sinks = (
            [Reading(twins.slot(cache.name))],
            torch.randn(heads) if heads % 2 else None,
        )
        twins.call("attend", torch.randn(tokens, heads, dim), readings, 0.3, sinks, value_dim)


@pytest.mark.parametrize("pages", ["bfloat16", "float16", "float8_e4m3fn"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_queries_may_be_narrow(backend, pages, dtype):
    twins = Twins(backend, kv(dtype=pages, key_dim=32))
    twins.begin({"a": 20})
    twins.fill("kv")
    queries, readings = torch.randn(20, 4, 32).to(dtype), [Reading(twins.slot("kv"))]
    found = twins.store.attend(queries.to(twins.device), readings, 0.2)
    agree(found, twins.reference.attend(queries.float(), readings, 0.2), 2e-5)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("dim", [256, 259])
def test_a_lone_row_of_every_fp8_number_is_attended_exactly(numba_backend, dtype, dim):
    twins = Twins(numba_backend, kv(dtype=dtype, heads=1, key_dim=16, value_dim=dim))
    twins.begin({"a": 1})
    values = torch.arange(dim).to(torch.uint8).view(getattr(torch, dtype))
    twins.store.write(twins.slot("kv"), torch.cat((torch.ones(16).to(values), values))[None])
    found = twins.store.attend(torch.ones(1, 1, 16), [Reading(twins.slot("kv"))], 1)
    torch.testing.assert_close(found[0, 0], values.float(), atol=0, rtol=0, equal_nan=True)


def test_one_softmax_spans_a_window_and_a_selection(backend):
    twins = Twins(
        backend,
        latent("window", keep="window", span=12),
        latent("pooled", tokens_per_row=4, dtype="bfloat16"),
        latent("keys", tokens_per_row=4, dim=16),
    )
    for tokens in twins.steps():
        for name in twins.caches:
            twins.fill(name)
        asked = torch.randn(tokens, 32, 16), torch.randn(tokens, 32)
        selection = twins.call("select", twins.slot("keys"), *asked, 4)
        readings = [Reading(twins.slot("window")), Reading(twins.slot("pooled"), selection)]
        twins.call("attend", torch.randn(tokens, 4, 24), readings, 0.2, torch.randn(4))


def test_a_selection_cannot_reach_past_what_a_token_sees(backend):
    twins = Twins(backend, latent())
    twins.begin({"a": 3})
    twins.fill("latent")
    slot, queries = twins.slot("latent"), torch.randn(3, 2, 24)

    def reading(rows, counts):
        return [Reading(slot, Selection(torch.tensor(rows).int(), torch.tensor(counts).int()))]

    wild = reading([[0, 0], [-7, 1], [2, 10**9]], [-99, 2, 99])
    with twins.checked([("latent", twins.step.tables[0][0])], []):
        found = twins.store.attend(*moved([queries, wild], twins.device), 1)
    agree(found, twins.reference.attend(queries, reading([[0], [1], [2]], [0, 1, 1]), 1), 2e-5)


def test_a_sharp_softmax_gives_exactly_one_row(backend):
    twins = Twins(backend, latent(dim=2))
    for tokens in twins.steps():
        spans = zip(twins.step.starts, twins.step.ends, strict=True)
        positions = torch.cat([torch.arange(start, end) for start, end in spans]).float()
        twins.fill("latent", torch.stack([positions, torch.randn(tokens)], dim=1))
        queries = torch.tensor([[256.0, 0], [-256.0, 0]]).expand(tokens, 2, 2)
        twins.call("attend", queries, [Reading(twins.slot("latent"))], 1.0, tolerance=0)


def test_a_long_decode_is_split_and_merged(backend):
    twins = Twins(backend, latent(dim=64, dtype="bfloat16"), max_len=1024)
    for tokens in twins.steps(LONG):
        twins.fill("latent", small_integers(tokens, 64))
    slot = twins.slot("latent")
    twins.call("attend", torch.randn(2, 3, 64), [Reading(slot)], 0.1)
    selection = twins.call("select", slot, small_integers(2, 8, 64), small_integers(2, 8), 520)
    twins.call("attend", torch.randn(2, 3, 64), [Reading(slot, selection)], 0.1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("group", [3, 8, 12, 24])
def test_every_band_of_queries_over_many_tiles(numba_backend, dtype, group):
    cache = kv(dtype=dtype, key_dim=96, value_dim=112, keep="window", span=200)
    twins = Twins(numba_backend, cache, memory_bytes=1 << 21, max_len=256)
    twins.begin({"a": 205})
    twins.fill("kv")
    for tokens in twins.steps(({"a": 1, "b": 1}, {"a": 7, "b": 1})):
        twins.fill("kv")
        queries = torch.randn(tokens, 2 * group, 96)
        for asked in queries, queries.bfloat16():
            twins.call("attend", asked, [Reading(twins.slot("kv"))], 0.1)


@pytest.mark.parametrize("dim", [32, 48])
def test_bfloat16_products_are_exact_and_add_in_float32(backend, dim):
    """Two scores near 16 differ by 2 ** -14, the last bit of one product."""
    twins = Twins(backend, latent(dim=dim, dtype="bfloat16"))
    twins.begin({"a": 2})
    rows, queries = torch.zeros(2, dim), torch.zeros(2, 1, dim)
    rows[:, :3] = torch.tensor([[1 + 2**-7, 0, 15], [0, 1 + 2**-6, 15]])
    queries[..., :3] = torch.tensor([1 + 2**-7, 1, 1])
    twins.fill("latent", rows)
    found = twins.call("attend", queries.bfloat16(), [Reading(twins.slot("latent"))], 2.0**14)
    assert found[1, 0, 0] == pytest.approx((1 + 2**-7) * torch.tensor(1.0).sigmoid())


@pytest.mark.parametrize(
    ("cache", "heads", "dim", "k"),
    [
        (latent(), 1, 24, 5),
        (latent(dtype="bfloat16"), 3, 16, 1),
        (latent(dtype="float8_e4m3fn", tokens_per_row=4), 64, 17, 4),
        (latent(dtype="int8", keep="window", span=11), 5, 24, 3),
        (kv(keep="chunk", span=16), 2, 40, 100),
    ],
)
def test_select_lets_the_lower_row_win_a_tie(backend, cache, heads, dim, k):
    twins = Twins(backend, cache)
    for tokens in twins.steps():
        twins.fill(cache.name, small_integers(*twins.new_rows(cache.name).shape))
        asked = small_integers(tokens, heads, dim), small_integers(tokens, heads)
        twins.call("select", twins.slot(cache.name), *asked, k)


def test_select_among_pooled_keys(backend):
    twins = Twins(backend, latent())
    for tokens in twins.steps(({"b": 1}, {"a": 21, "b": 1}, {"b": 30, "a": 1})):
        keys = Pooled(torch.randn(sum(end // 3 for end in twins.step.ends), 20), 3)
        twins.call("select", keys, torch.randn(tokens, 32, 17), torch.randn(tokens, 32), 4)
