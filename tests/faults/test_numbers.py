"""Unlisted faults of a store that only extreme numbers or a long context show."""

from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.suite.catalogue import catalogue
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Selection
from multikv_reference import ReferenceBackend, store
from multikv_reference.arithmetic import attention, best_rows, delta_rule, pooled_row
from multikv_reference.pages import save_tensor
from multikv_reference.rows import encode
from multikv_reference.store import RowStore, visible_rows

SPLIT = 1024


def computing(**functions):
    """A store that calls these in the place of the reference's functions of the same names."""

    def patched(method):
        def run(*arguments):
            with ExitStack() as patches:
                for name, function in functions.items():
                    patches.enter_context(patch.object(store, name, function))
                return method(*arguments)

        return run

    operations = ("write", "pool", "select", "attend", "taps", "delta")
    return type("Store", (RowStore,), {op: patched(getattr(RowStore, op)) for op in operations})


def weighing(softmax):
    """`softmax` takes logits [heads, rows] and sinks [heads, 1], which are -inf for none."""

    def attend(query, keys, values, sinks):
        if not len(keys):
            return attention(query, keys, values, sinks)
        keys, values = (x.repeat_interleave(len(query) // x.shape[1], 1) for x in (keys, values))
        sinks = torch.full((len(query),), -torch.inf) if sinks is None else sinks
        weights = softmax(torch.einsum("hd,rhd->hr", query, keys), sinks[:, None])
        return torch.einsum("hr,rhd->hd", weights, values)

    return computing(attention=attend)


def softmax(logits, sinks):
    return torch.cat([logits, sinks], 1).softmax(1)[:, :-1]


def shifted(logits, sinks, peak):
    return (logits - peak).exp() / (torch.cat([logits, sinks], 1) - peak).exp().sum(1, True)


def sink_by_quotient(logits, sinks):
    total = logits.logsumexp(1, True).exp()
    return logits.softmax(1) * torch.where(sinks.isinf(), 1, total / (total + sinks.exp()))


def by_splits(logits, sinks):
    """Right: the parts of a softmax in base 2, joined by the logarithms of their sums."""
    parts = (logits * 1.442695 * 0.6931472).split(16, 1)
    shares = softmax(torch.stack([part.logsumexp(1) for part in parts], 1), sinks)
    return torch.cat([part.softmax(1) * shares[:, n, None] for n, part in enumerate(parts)], 1)


def gating(change):
    def pool(rows, pooling):
        return pooled_row(*(change(rows, pooling) if pooling.bias is not None else (rows, pooling)))

    return computing(pooled_row=pool)


def with_a_masked_run(rows, pooling):
    """The run before the first is there, with gates of -10,000."""
    if not pooling.overlap or len(rows) > pooling.ratio:
        return rows, pooling
    masked, channels = torch.zeros_like(rows), pooling.bias.shape[1]
    masked[:, channels : 2 * channels] = -1e4 - pooling.bias
    return torch.cat([masked, rows]), pooling


def saving(dtype, change):
    def row(cache, numbers):
        return encode(cache, change(numbers.float()) if cache.dtype == dtype else numbers)

    def state(pages, block, tensor, numbers):
        is_spoilt = pages.cache.tensors[tensor].dtype == dtype
        save_tensor(pages, block, tensor, change(numbers.float()) if is_spoilt else numbers)

    return computing(encode=row, save_tensor=state)


def scoring(change):
    def best(scores, k):
        scores = {row: change(score, row) for row, score in scores.items()}
        kept = [row for row in scores if scores[row] is not None]
        return sorted(sorted(kept, key=lambda row: -scores[row])[:k])

    return computing(best_rows=best)


def stepping(change):
    """`change` has one head's state and inputs."""
    return computing(delta_rule=lambda *given: delta_rule(*torch.vmap(change)(*given)))


def tapping(dtype):
    class Store(RowStore):
        def taps(self, *arguments):
            taps = super().taps(*arguments)
            return taps.to(dtype).long() if taps.dtype == torch.int64 else taps

    return Store


class DividesByDecay(RowStore):
    """Results are scaled by the decay since the start of a tile of 16 tokens, and back."""

    def delta(self, slot, tensor, queries, keys, values, log_decay, beta):
        logs = torch.cat([tile.cumsum(0) for tile in log_decay.amin(2, True).split(16)])
        results = super().delta(slot, tensor, queries, keys, values, log_decay, beta)
        return results * (logs.exp() * (-logs).exp())


class ReadsBytesAsSigned(RowStore):
    def pool(self, slot, rows, pooling):
        pooled = super().pool(slot, rows, pooling)
        return pooled - 256 * (pooled > 127) * (self._paged[slot].cache.dtype == "uint8")


EXTREME = {
    "an unshifted softmax": weighing(lambda x, sinks: shifted(x, sinks, 0)),
    "a peak that starts at 0": weighing(
        lambda x, sinks: shifted(x, sinks, x.amax(1, True).maximum(sinks).clamp(min=0))
    ),
    "a mask of -50,000": weighing(lambda x, sinks: softmax(x, sinks.clamp(min=-5e4))),
    "logits cut at 80": weighing(lambda x, sinks: softmax(x.clamp(max=80), sinks)),
    "a sink by a quotient": weighing(sink_by_quotient),
    "values in float16": computing(
        attention=lambda q, k, v, s: attention(q, k, v.half().float(), s)
    ),
    "gates cut at 30": gating(lambda r, p: (r, replace(p, bias=p.bias.clamp(-30, 30)))),
    "a gate mask of -10,000": gating(with_a_masked_run),
    "fp8 that ends at 240": saving("float8_e4m3fn", lambda x: x.clamp(-240, 240)),
    "fp8 that wraps": saving("float8_e4m3fn", lambda x: torch.where(x.abs() > 500, x / 2**16, x)),
    "fp8 by way of float16": saving("float8_e5m2", torch.Tensor.half),
    "no subnormal float16": saving("float16", lambda x: x * (x.abs() >= 2**-14)),
    "bfloat16 in float16's range": saving("bfloat16", lambda x: x.clamp(-65504, 65504)),
    "halves rounded up": saving("float8_e4m3fn", lambda x: x * (1 + 2**-23)),
    "signed bytes": ReadsBytesAsSigned,
    "taps in float64": tapping(torch.float64),
    "a score mask of -1e9": scoring(lambda score, row: score if score > -1e9 else None),
    "ties broken by 1e-6": scoring(lambda score, row: score - 1e-6 * row / 1000),
    "scores cut at 2**24": scoring(lambda score, row: min(score, 2**24)),
    "a quotient of decays": DividesByDecay,
    "decay cut at -5": stepping(lambda s, k, v, g, b: (s, k, v, g.clamp(min=-5), b)),
    "slight decay ignored": stepping(lambda s, k, v, g, b: (s, k, v, g * (g.min() < -5e-4), b)),
    "beta cut at 1": stepping(lambda s, k, v, g, b: (s, k, v, g, b.clamp(max=1))),
    "beta 0 as padding": stepping(lambda s, k, v, g, b: (s, k, v, g * (b != 0), b)),
    "a state in float16's range": stepping(lambda s, *rest: (s.clamp(-65504, 65504), *rest)),
}


def attending(change):
    """`change` has the caches and the arguments, once a request is longer than a split."""

    class Store(RowStore):
        def attend(self, queries, readings, scale, sinks=None, value_dim=None):
            given = {"readings": readings, "sinks": sinks, "value_dim": value_dim}
            if max(self._step.ends) > SPLIT:
                caches = [self._paged[reading.slot].cache for reading in readings]
                given |= change(caches, len(queries), **given) or {}
            return super().attend(queries, scale=scale, **given)

    return Store


def fp8_decode_without_sinks(caches, tokens, **_):
    return tokens <= 2 and "float8" in caches[0].dtype and {"sinks": None}


def a_sink_for_each_reading(caches, tokens, sinks, value_dim, **_):
    twice = len(caches) > 1 and sinks is not None and value_dim
    return twice and {"sinks": sinks + 0.693}


def chunks_read_one_cache(caches, tokens, readings, **_):
    return tokens > 16 and caches[0].keep == "window" and {"readings": readings[:1]}


def short_selections(caches, tokens, readings, **_):
    def cut(chosen):
        return chosen and Selection(chosen.rows, chosen.counts.clamp(max=SPLIT))

    return {"readings": [replace(each, selection=cut(each.selection)) for each in readings]}


def seeing(change):
    return computing(visible_rows=lambda cache, at: change(cache, visible_rows(cache, at)))


def pooling_with(change):
    class Store(RowStore):
        def pool(self, slot, rows, pooling):
            return super().pool(slot, rows, change(self._paged[slot].cache, pooling) or pooling)

    return Store


def one_tile_of_bias(cache, pooling):
    is_hit = cache.keep == "ring" and pooling.overlap
    return is_hit and replace(pooling, bias=pooling.bias[torch.arange(pooling.ratio) % 64])


class PoolsFrom12Bits(RowStore):
    def pool(self, *arguments):
        def rows(pages, chunk, rows):
            return RowStore._rows(self, pages, chunk, [row % 4096 for row in rows])

        with patch.object(self, "_rows", rows):
            return super().pool(*arguments)


class RestartsLongChunks(RowStore):
    def delta(self, slot, tensor, queries, keys, values, log_decay, beta):
        log_decay = log_decay.clone()
        log_decay[2048::2048] = -100
        return super().delta(slot, tensor, queries, keys, values, log_decay, beta)


class TapsWithinTiles(RowStore):
    def taps(self, *arguments):
        taps = super().taps(*arguments)
        taps[SPLIT::SPLIT, :, :-1] = 0
        return taps


LONG = {
    "a sink in each split": weighing(
        lambda x, sinks: softmax(x, sinks + torch.tensor(1.0 + x.shape[1] // SPLIT).log())
    ),
    "fp8 decode without sinks": attending(fp8_decode_without_sinks),
    "a sink for each reading": attending(a_sink_for_each_reading),
    "a second reading dropped": attending(chunks_read_one_cache),
    "1,024 selected rows": attending(short_selections),
    "4,096 rows": seeing(lambda cache, rows: rows[:4096]),
    "a long window one row short": seeing(
        lambda cache, rows: rows[cache.keep == "window" and len(rows) > SPLIT :]
    ),
    "a long chunk without its last row": seeing(
        lambda cache, rows: rows[:-1] if cache.keep == "chunk" and len(rows) > SPLIT else rows
    ),
    "whole tiles of compressed rows": seeing(
        lambda cache, rows: rows[:SPLIT] if cache.tokens_per_row > 1 else rows
    ),
    "4,096 candidates": computing(
        best_rows=lambda scores, k: best_rows(dict(list(scores.items())[:4096]), k)
    ),
    "k of 1,024": computing(best_rows=lambda scores, k: best_rows(scores, min(k, SPLIT))),
    "one tile of bias": pooling_with(one_tile_of_bias),
    "again of 1,024": pooling_with(lambda _, p: replace(p, again=min(p.again, SPLIT))),
    "12-bit rows": PoolsFrom12Bits,
    "a long chunk restarted": RestartsLongChunks,
    "taps within tiles": TapsWithinTiles,
}


def run(part, row):
    backend = ReferenceBackend()
    backend.store = part
    candidate = Candidate(Completed(backend, "changed"), ("--backend", "changed"))
    checks = catalogue(candidate, Settings((), levels=("store",)))
    [check] = [check for check in checks if check.case == f"{row}/store/arithmetic"]
    check.run()


def finding(part, row):
    with pytest.raises(Mismatch) as failure:
        run(part, row)
    assert failure.value.finding.subject != "error"
    return failure.value.finding


@pytest.mark.parametrize("part", EXTREME.values(), ids=EXTREME)
def test_extreme_numbers_catch(part):
    assert "expected" in finding(part, "extreme").difference


@pytest.mark.parametrize("part", LONG.values(), ids=LONG)
def test_a_long_context_catches(part):
    assert "expected" in finding(part, "crossed").difference


class Chunked(RowStore):
    """Right: each chunk's delta rule at once, in float32, from sums of the log decays."""

    def delta(self, slot, tensor, *inputs):
        results, pages = super().delta(slot, tensor, *inputs), self._states[slot]
        if self._step.starts[0] == 0 and pages.cache.tensors[tensor].dtype == "float32":
            q, k, v, g, beta = (x[: self._step.ends[0]].transpose(0, 1) for x in inputs)
            logs = g.cumsum(1)
            faded = k[:, None] * (logs[:, :, None] - logs[:, None]).clamp(max=0).exp()
            by_keys, by_queries = ((x[:, :, None] * faded).sum(3) for x in (k, q))
            below, v = beta[..., None] * by_keys.tril(-1), beta[..., None] * v
            changes = torch.linalg.solve_triangular(below, v, upper=False, unitriangular=True)
            results[: self._step.ends[0]] = (by_queries.tril() @ changes).transpose(0, 1)
        return results


RIGHT = {
    "splits": (weighing(by_splits), "extreme"),
    "long splits": (weighing(by_splits), "crossed"),
    "a chunked delta rule": (Chunked, "extreme"),
    "saturation": (saving("float16", lambda x: x.clamp(-65504, 65504)), "extreme"),
    "NaN for overflow": (
        saving("float8_e4m3fn", lambda x: torch.where(x.abs() > 464, torch.nan, x)),
        "extreme",
    ),
}


@pytest.mark.parametrize(("part", "row"), RIGHT.values(), ids=RIGHT)
def test_other_right_arithmetic_passes(part, row):
    run(part, row)
