"""Head-major pages, transposed states, rows of parts and padded steps, against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from twins import RAGGED, Twins, agree, delta_inputs, kv, latent, moved, numbers, state

from multikv_contract import BadInput, Pooled, Pooling, Reading, RowPart, Step, Unsupported

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
MIXED = (
    RowPart(dim=12, dtype=E4M3, scale_group=4, scale="exponent"),
    RowPart(dim=5, dtype="bfloat16"),
    RowPart(dim=6, dtype=E5M2, scale_group=3),
    RowPart(dim=1, dtype=E4M3, scale_group=1, scale="power_of_two"),
)
"""24 numbers in 29 bytes, with 15 bytes of scales. Some parts start at an odd byte."""
SCALED = (RowPart(dim=24, dtype=E4M3, scale_group=8),)


def exercise(twins, name, script=RAGGED[:3]):
    """Every operation on a paged cache. A key of `select` is a head's, and then a whole row."""
    cache, slot = twins.caches[name], twins.slot(name)
    key_dim = cache.dim if cache.kind == "latent" else cache.key_dim
    for tokens in twins.steps(script):
        rows = twins.new_rows(name)
        twins.call("pool", slot, rows, Pooling(2, torch.randn(2, 6), overlap=True))
        twins.fill(name, rows)
        twins.assert_same_bytes()
        for dim in key_dim, rows.shape[1]:
            asked = torch.randn(tokens, 8, dim), torch.rand(tokens, 8)
            chosen = twins.call("select", slot, *asked, 3)
        readings = [Reading(slot), Reading(slot, chosen)]
        twins.call("attend", torch.randn(tokens, 6, key_dim), readings, 0.2)


@pytest.mark.parametrize(
    "cache",
    [
        kv(head_major=True, heads=3, value_dim=5),
        kv(head_major=True, dtype="bfloat16", key_dim=32, row_bytes=144, tokens_per_row=2),
        kv(head_major=True, dtype=E4M3, block_tokens=1, keep="window", span=9),
        kv(row_bytes=160),
    ],
)
def test_heads_that_stand_apart(backend, cache):
    exercise(Twins(backend, cache), "kv")


@pytest.mark.parametrize(
    "cache",
    [
        latent(parts=MIXED, row_bytes=44),
        latent(parts=MIXED, row_bytes=47, scales_last=True, keep="window", span=11, dtype="uint8"),
        latent(parts=SCALED, row_bytes=36, tokens_per_row=2, keep="chunk", span=16),
        kv(parts=MIXED, row_bytes=45, key_dim=17, value_dim=7, scales_last=True),
        kv(parts=SCALED, row_bytes=40, key_dim=12, scales_last=True, head_major=True),
    ],
)
def test_rows_of_parts(backend, cache):
    exercise(Twins(backend, cache), cache.name)


@pytest.mark.parametrize(("keep", "again"), [("ring", 0), ("all", 10**18)])
def test_parts_are_pooled_as_they_are_kept_at_any_magnitude(backend, keep, again):
    twins = Twins(backend, latent(parts=MIXED, row_bytes=44, keep=keep))
    for tokens in twins.steps():
        rows = twins.new_rows("latent") * 10.0 ** torch.randint(-9, 9, (tokens, 1))
        rows[0, :4], rows[0, 4:8], rows[0, 8] = 0, 448 * 8, 448 * 8.001
        pooling = Pooling(1 if again else 2, again=again)
        twins.call("pool", twins.slot("latent"), rows, pooling, tolerance=0)
        twins.fill("latent", rows)
    twins.assert_same_bytes()


def test_parts_need_room_for_their_scales(backend):
    twins = Twins(backend, latent(parts=MIXED, row_bytes=43), reference=False)
    twins.begin({"a": 1})
    with pytest.raises(Unsupported, match="row_bytes is 43, and a row's numbers take 44"):
        twins.store.write(twins.slot("latent"), twins.new_rows("latent"))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((7, 3), "bfloat16"), ((3, 5, 2), "float32"), ((2, 520, 4), E5M2), ((2, 3, 2), "int64")],
)
def test_a_transposed_history(backend, shape, dtype):
    cache = state((shape, dtype), (shape, "float16"), transposed=True)
    twins, channels = Twins(backend, cache, prefix_caching=True), np.prod(shape[:-1])
    for tokens in twins.steps(({"a": 9, "b": 1}, {"a": 1, "b": 1}, {"c": 2, "a": 7, "b": 2})):
        values = numbers("float32", tokens, channels)
        given = torch.randint(2**62, values.shape) if dtype == "int64" else values
        twins.call("taps", twins.slot("state"), 0, given, tolerance=0)
        twins.call("convolve", twins.slot("state"), 1, values, torch.randn(channels, shape[-1] + 1))
    twins.assert_same_bytes()


@pytest.mark.parametrize("shape", [(2, 17, 24), (1, 64, 64), (1, 40, 70)])
def test_a_transposed_state_of_the_delta_rule(backend, shape):
    twins = Twins(backend, state((shape, "float32"), transposed=True), prefix_caching=True)
    for tokens in twins.steps():
        twins.call("delta", twins.slot("state"), 0, *delta_inputs(tokens, *shape, shape[1]))
    found, expected = twins.memory.cpu(), twins.expected_memory
    torch.testing.assert_close(
        found.view(torch.float32), expected.view(torch.float32), equal_nan=True
    )


@pytest.mark.parametrize("parts", [{}, {"parts": SCALED, "row_bytes": 36}])
def test_padding_selects_nothing_and_changes_nothing(backend, parts):
    history = (6, 3), "float32"
    caches = latent(tokens_per_row=2, **parts), state(history, history, ((2, 4, 4), "float32"))
    twins = Twins(backend, *caches)
    paged, recurrent, filters = twins.slot("latent"), twins.slot("state"), torch.randn(6, 4)

    def padded(tensor):
        return torch.cat([tensor, torch.full((padding, *tensor.shape[1:]), torch.nan)])

    def call(operation, *arguments):
        found, expected = twins.both(operation, *arguments)
        assert found.shape == expected.shape
        agree(found[:tokens], expected[:tokens], 2e-5)

    for lengths, padding in zip(RAGGED, (1, 6, 41, 2), strict=True):
        twins.begin(lengths, padding=padding)
        tokens, rows = twins.tokens, padded(twins.new_rows("latent"))
        keys = Pooled(twins.call("pool", paged, rows, Pooling(2, again=99)), 4)
        twins.fill("latent", rows)
        queries, weights = padded(torch.randn(tokens, 8, 24)), padded(torch.rand(tokens, 8))
        twins.call("select", keys, queries, weights, 2)
        chosen = twins.call("select", paged, queries, weights, 3)
        call("attend", queries, [Reading(paged), Reading(paged, chosen)], 0.2)
        call("taps", recurrent, 0, padded(torch.randn(tokens, 6)))
        call("convolve", recurrent, 1, padded(torch.randn(tokens, 6)), filters)
        call("delta", recurrent, 2, *map(padded, delta_inputs(tokens, 2, 4, 4, 1)))
        assert torch.equal(
            *(pool.view(torch.int32) == -1 for pool in (twins.memory.cpu(), twins.expected_memory))
        )


def test_a_step_of_nothing_but_padding(backend):
    twins = Twins(backend, latent(), state(((6, 3), "float32")), reference=False)
    empty = Step([], [], [np.zeros((0, 1), np.int32)] * 2, [np.zeros(0, np.int64)] * 2, [], 3)
    twins.begin_step(empty)
    rows, queries, values = moved([torch.ones(3, *s) for s in ((24,), (2, 24), (6,))], twins.device)
    twins.store.write(twins.slot("latent"), rows)
    assert not twins.store.attend(queries, [Reading(twins.slot("latent"))], 1).any()
    assert twins.store.taps(twins.slot("state"), 0, values).shape == (3, 6, 4)
    twins.assert_same_bytes()
    with pytest.raises(BadInput, match=r"rows: must be \[3, 24\], not \[0, 24\]"):
        twins.store.write(twins.slot("latent"), rows[:0])
    with pytest.raises(BadInput, match="padding: must be from 0"):
        twins.store.begin(replace(empty, padding=-1))
