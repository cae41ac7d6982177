"""taps, convolve and delta, against the reference."""

from itertools import product

import pytest
import torch
from twins import FLOATS, PAGE_DTYPES, RAGGED, Twins, delta_inputs, numbers, state

from multikv_contract import BadInput, Unsupported


@pytest.mark.parametrize("dtype", [*PAGE_DTYPES, "int32", "int64"])
def test_taps_of_every_dtype(backend, dtype):
    twins = Twins(backend, state(((2, 1), "int64"), ((2, 7, 3), dtype)), prefix_caching=True)
    for tokens in twins.steps():
        values = numbers(dtype, tokens, 14)
        values = values if dtype in FLOATS else values.long()
        twins.call("taps", twins.slot("state"), 1, values, tolerance=0)
        twins.call("taps", twins.slot("state"), 0, torch.randint(2**62, (tokens, 2)), tolerance=0)
    twins.assert_same_bytes()


@pytest.mark.parametrize("shape", [(2,), (600, 9)])
def test_taps_survive_a_rollback(backend, shape):
    twins = Twins(backend, state((shape, "float32")), draft_tokens=3)
    for length, dropped in (4, 3), (5, 1), (4, 0):
        twins.begin({"a": length}, drafts=3)
        values = torch.randn(length, shape[0] if shape[1:] else 1)
        twins.call("taps", twins.slot("state"), 0, values, tolerance=0)
        twins.allocator.rollback("a", dropped)
    twins.assert_same_bytes()


@pytest.mark.parametrize("dtype", FLOATS)
def test_convolve_rounds_and_saves_as_taps_does(backend, dtype):
    twins = Twins(backend, state(((2, 1), "int64"), ((3, 7, 3), dtype)), prefix_caching=True)
    weight, bias = torch.randn(21, 4), torch.randn(21)
    for tokens, options in zip(twins.steps(), product((None, bias), (False, True)), strict=True):
        twins.call("convolve", twins.slot("state"), 1, torch.randn(tokens, 21), weight, *options)
    twins.assert_same_bytes()


@pytest.mark.parametrize("shape", [(2,), (5, 1), (530, 9)])
def test_convolve_survives_a_rollback_and_extreme_sums(backend, shape):
    twins = Twins(backend, state((shape, "float32")), draft_tokens=3)
    channels = shape[0] if shape[1:] else 1
    weight = torch.randn(channels, shape[-1] + 1)
    for length, dropped, bias in (4, 3, 0.0), (13, 1, 1e4), (4, 0, -1e4), (4, 0, 1.0):
        twins.begin({"a": length}, drafts=3)
        inputs = torch.randn(length, channels), weight, torch.full((channels,), bias)
        twins.call("convolve", twins.slot("state"), 0, *inputs, True)
        twins.allocator.rollback("a", dropped)
    twins.assert_same_bytes()


def test_convolve_refuses_what_it_cannot_take(backend):
    twins = Twins(backend, state(((2, 3), "int64"), ((2, 3), "float32")))
    twins.begin({"a": 1})
    slot, values, weight = twins.slot("state"), torch.zeros(1, 2), torch.zeros(2, 4)
    with pytest.raises(Unsupported, match="a convolution needs a floating dtype"):
        twins.store.convolve(slot, 0, values, weight)
    with pytest.raises(BadInput, match=r"weight: must be \[2, 4\], not \[2, 3\]"):
        twins.store.convolve(slot, 1, values, weight[:, :3])
    with pytest.raises(BadInput, match=r"bias: must be \[2\], not \[1\]"):
        twins.store.convolve(slot, 1, values, weight, torch.zeros(1))


@pytest.mark.parametrize(
    ("shape", "per_channel", "steepness"),
    [
        ((3, 17, 24), False, 0.1),
        ((1, 24, 17), True, 0.1),
        ((2, 16, 64), True, 8),
        ((1, 128, 128), False, 300),
    ],
)
def test_delta(backend, shape, per_channel, steepness):
    cache = state(((5,), "float32"), (shape, "float32"))
    twins = Twins(backend, cache, prefix_caching=True, checkpoint_blocks=1, memory_bytes=1 << 21)
    for tokens in twins.steps():
        inputs = delta_inputs(tokens, *shape, shape[1] if per_channel else 1, steepness)
        twins.call("delta", twins.slot("state"), 1, *inputs)


def test_delta_is_stable_when_every_key_is_the_same(backend):
    twins = Twins(backend, state(((1, 16, 16), "float32")))
    twins.begin({"a": 70})
    queries, keys, values, log_decay, beta = delta_inputs(70, 1, 16, 16, 1, steepness=0)
    same = keys[:1].expand_as(keys)
    twins.call("delta", twins.slot("state"), 0, queries, same, values, log_decay, beta.fill_(1))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_state_is_rounded_only_when_it_is_saved(backend, dtype):
    twins = Twins(backend, state(((2, 4, 5), dtype)), draft_tokens=2)
    for lengths in RAGGED:
        twins.begin(lengths)
        # With these, every sum is exact in float32.
        keys = torch.eye(4)[torch.randint(4, (twins.tokens, 2))]
        values = torch.randint(-4000, 4000, (twins.tokens, 2, 5)) / 64
        still, beta = torch.zeros(twins.tokens, 2, 1), torch.ones(twins.tokens, 2)
        twins.call("delta", twins.slot("state"), 0, keys.roll(1, 2), keys, values, still, beta)
    twins.assert_same_bytes()


@pytest.mark.parametrize("decays", [1, 5])
def test_a_huge_state_outlasts_decays_whose_product_underflows(numba_backend, decays):
    twins = Twins(numba_backend, state(((1, 5, 3), "float32")))
    twins.begin({"a": 12})
    queries, keys, values, log_decay, beta = delta_inputs(12, 1, 5, 3, decays, steepness=0)
    values[5], beta[5], beta[6:], log_decay[6:, :, -1] = 1e37, 1, 0, -19
    queries[..., :-1] = 0
    found, expected = twins.both(
        "delta", twins.slot("state"), 0, queries, keys, values, log_decay, beta
    )
    torch.testing.assert_close(found[6:], expected[6:], atol=0, rtol=1e-4)


@pytest.mark.parametrize("decays", [1, 5])
def test_a_nan_reaches_no_earlier_token_and_no_other_request(numba_backend, decays):
    twins = Twins(numba_backend, state(((1, 5, 3), "float32")))
    for poisoned in range(5):
        twins.begin({"abcde"[poisoned]: 6, "z": 7})
        inputs = delta_inputs(13, 1, 5, 3, decays)
        inputs[poisoned][4] = torch.nan
        found, expected = twins.both("delta", twins.slot("state"), 0, *inputs)
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5, equal_nan=True)
