"""How Triton's attention and selection fill a GPU, and their 16-bit precision."""

from contextlib import contextmanager

import pytest
import torch
from benchmarks.scene import GLM, LLAMA, QWEN, Scene
from twins import Twins, agree, kv, latent

from multikv_conformance.backends.loading import load_candidate
from multikv_contract import BadInput, Reading, Step
from multikv_optimized import OptimizedBackend


@contextmanager
def launches(*, run=True):
    from multikv_optimized.kernels.gpu.runtime import intercepted

    noted = []
    with intercepted(lambda launch: (noted.append(launch), run and launch.run())):
        yield noted


def names(noted):
    return [launch.kernel.name for launch in noted]


def decoding(backend, cache, lengths, padding=0):
    """Twins at a decode after these lengths. The reference alone has written the small integers."""
    twins = Twins(backend, cache, max_len=max(lengths.values()) + 1, step_tokens=8192)
    for step in lengths, dict.fromkeys(lengths, 1):
        twins.begin(step, padding=0 if step is lengths else padding)
        rows = twins.new_rows(cache.name).mul(2).round()
        if step is not lengths:
            rows = torch.cat((rows, rows[:1].expand(padding, -1)))
        twins.reference.write(twins.slot(cache.name), rows)
    twins.memory.copy_(twins.expected_memory)
    return twins


def rehearsed(backend, model, ends):
    """The launches of a decode, over tables that name one block."""
    scene = Scene(backend, model.cache("bfloat16"), 1, model.block_tokens)
    table = torch.ones(len(ends), -(-max(ends) // model.block_tokens), dtype=torch.int32).numpy()
    slots = torch.zeros(len(ends), dtype=torch.int64).numpy()
    scene.store.begin(Step([end - 1 for end in ends], ends, [table], [slots], []))
    queries = torch.zeros(len(ends), model.query_heads, model.key_dim, dtype=torch.bfloat16)
    with launches(run=False) as noted:
        scene.store.attend(queries, [Reading(scene.location.paged)], 1)
    return noted


@pytest.mark.parametrize("model", [LLAMA, QWEN, GLM])
@pytest.mark.parametrize(("requests", "least"), [(1, 128), (8, 132), (64, 132)])
def test_a_long_decode_fills_the_gpu(interpreter, model, requests, least):
    attend = rehearsed(interpreter, model, [8192] * requests)[0]
    assert attend.grid[0] >= least
    assert attend.arguments["items"][:, -1].all()


def test_a_batch_that_fills_the_gpu_is_not_merged(interpreter):
    noted = rehearsed(interpreter, GLM, [8192] * 132)
    assert names(noted) == ["attend"]
    assert noted[0].grid == (132,)


def test_the_grid_follows_the_device(interpreter, monkeypatch):
    monkeypatch.setattr("multikv_optimized.kernels.gpu.splits.multiprocessors", lambda _: 108)
    assert rehearsed(interpreter, GLM, [8192] * 8)[0].grid == (108,)


def test_lengths_move_the_splits_and_leave_the_launches(interpreter):
    def form(launch):
        given = launch.arguments.items()
        return launch.grid, {n: v.shape if torch.is_tensor(v) else v for n, v in given}

    even, ragged = (rehearsed(interpreter, GLM, ends) for ends in ([8192] * 4, [5, 8000, 1, 640]))
    assert [*map(form, even)] == [*map(form, ragged)]
    parts = [noted[0].arguments["first_parts"].diff().tolist() for noted in (even, ragged)]
    assert parts == [[33] * 4, [1, 120, 1, 10]]


def test_a_short_decode_is_not_merged(triton_backend):
    twins = decoding(triton_backend, latent(), {"a": 40, "b": 3})
    with launches() as noted:
        twins.call(
            "attend", torch.randn(2, 3, 24), [Reading(twins.slot("latent"))], 0.1, torch.randn(3)
        )
    assert names(noted) == ["attend"]


@pytest.mark.parametrize(
    ("cache", "length", "parts"),
    [
        (kv(dtype="float8_e4m3fn", keep="window", span=200), 300, 3),
        (latent(dim=150, dtype="bfloat16"), 330, 5),
        (latent(dim=8, block_tokens=64), 2200, 34),
    ],
)
def test_one_launch_has_whole_tokens_and_split_ones(triton_backend, cache, length, parts):
    twins = decoding(triton_backend, cache, {"a": 2, "b": length, "c": 70}, padding=1)
    queries = torch.randn(4, 4, cache.dim if cache.kind == "latent" else cache.key_dim)
    readings, sinks = [Reading(twins.slot(cache.name))], torch.tensor([-torch.inf, 0, 5, 200])
    with launches() as noted:
        found, expected = twins.both("attend", queries, readings, 0.1, sinks)
    agree(found[:3], expected[:3], 2e-5)
    assert names(noted) == ["attend", "merge"]
    assert noted[0].arguments["first_parts"].diff().tolist() == [1, parts, 1, 1]


@pytest.mark.parametrize(
    ("length", "k", "rounds"),
    [(127, 16, 1), (128, 16, 2), (1100, 16, 3), (300, 3, 2), (9, 5000, 0), (4200, 4100, 0)],
)
def test_a_selection_is_made_in_rounds(triton_backend, length, k, rounds):
    """Scores tie often, within a segment and across segments."""
    cache = latent(dim=4, dtype="bfloat16", block_tokens=64)
    twins = decoding(triton_backend, cache, {"a": 2, "b": length, "c": min(length, 140)})
    queries, weights = torch.randn(3, 2, 4).round(), torch.tensor([[1.0, -1]] * 3)
    with launches() as noted:
        twins.call("select", twins.slot("latent"), queries, weights, k)
    assert names(noted) == ["score", *["keep_best"] * rounds]


@pytest.mark.parametrize("k", [5, 4097])
def test_a_selection_in_a_window_counts_from_the_first_token(triton_backend, k):
    twins = decoding(triton_backend, latent(dim=4, keep="window", span=150), {"a": 300, "b": 1})
    twins.call("select", twins.slot("latent"), torch.ones(2, 1, 4), torch.ones(2, 1), k)


@pytest.mark.parametrize("sign", [1.0, -1.0])
@pytest.mark.parametrize("k", [2, 3])
def test_a_selection_tells_scores_apart_by_their_last_bit(triton_backend, sign, k):
    twins = Twins(triton_backend, latent(dim=1))
    twins.begin({"a": 6})
    twins.fill("latent", 1 + 2**-23 * torch.tensor([[2.0], [0], [3], [1], [5], [4]]))
    twins.call("select", twins.slot("latent"), torch.ones(6, 1, 1), torch.full((6, 1), sign), k)


def test_a_selection_reads_each_score_once(interpreter):
    twins = decoding(interpreter, latent(dim=4, block_tokens=64), {"a": 1023})
    twins.call("select", twins.slot("latent"), torch.ones(1, 1, 4), torch.ones(1, 1), 4)
    assert 1024 * 4 < twins.checker.moved["keep_best"] < 1.2 * 1024 * 4


@pytest.mark.parametrize(
    ("cache", "dtype"),
    [
        (latent(dtype="bfloat16"), torch.bfloat16),
        (latent(dtype="float16"), torch.float16),
        (latent(dtype="float8_e4m3fn"), torch.bfloat16),
        (latent(), torch.float32),
    ],
)
def test_the_precision_cache_has_one_term_and_16_bit_results(triton_backend, cache, dtype):
    backend = OptimizedBackend(triton_backend.path, precision="cache")
    twins = decoding(backend, cache, {"a": 5, "b": 130})
    slot, queries = twins.slot("latent"), torch.randn(2, 2, 24).mul(4).round() / 4
    with launches() as noted:
        twins.call("select", slot, queries, torch.ones(2, 2), 4)
        found, expected = twins.both("attend", queries, [Reading(slot)], 0.1)
    assert found.dtype == dtype
    agree(found.float(), expected, max(2 * torch.finfo(dtype).eps, 2e-5))
    terms = {v for one in noted for name, v in one.arguments.items() if name.endswith("_TERMS")}
    assert terms == {1} or dtype == torch.float32


def test_caches_that_allow_different_dtypes_are_read_in_float32(triton_backend):
    backend = OptimizedBackend(triton_backend.path, precision="cache")
    twins = Twins(backend, latent("a", dtype="bfloat16"), latent("b", dtype="float16"))
    twins.begin({"a": 3})
    for name in "ab":
        twins.fill(name)
    twins.call("attend", torch.randn(3, 2, 24), [Reading(twins.slot(name)) for name in "ab"], 0.2)


@pytest.mark.parametrize(("suffix", "precision"), [("", "float32"), (":16bit", "cache")])
def test_the_suite_is_told_the_precision(triton_backend, suffix, precision):
    candidate = load_candidate(("--backend", f"optimized:{triton_backend.path}{suffix}"))
    assert candidate.backend.traits.precision == precision


def test_an_unknown_precision_is_refused():
    with pytest.raises(BadInput, match="'bfloat16' is not one of float32, cache"):
        OptimizedBackend(precision="bfloat16")
