"""A store's arithmetic against the reference's, on random numbers.

Tags are exact in every dtype and need no scale, gate or decay, so they judge none of these.
"""

from collections.abc import Iterable
from math import prod

import torch

from multikv_conformance.judges.allocate import Stepped
from multikv_conformance.judges.arguments import Arguments
from multikv_conformance.judges.crossings import Crossings
from multikv_conformance.judges.dirty import DirtyStore
from multikv_conformance.judges.extremes import Extremes
from multikv_conformance.judges.operations import (
    MOST_READING,
    Operations,
    Result,
    Results,
    compare,
    selected,
)
from multikv_conformance.judges.sparse import Sparse
from multikv_conformance.judges.tags import key_dim
from multikv_conformance.judges.whereabouts import Whereabouts
from multikv_contract import (
    Case,
    LatentCache,
    PagedCache,
    PagedSlot,
    Pooled,
    Pooling,
    Reading,
    RecurrentSlot,
    Selection,
    StateCache,
)
from multikv_reference.rows import decode, encode
from multikv_reference.sizes import DTYPE_BYTES, head_width, heads, row_bytes

_FEW_TOKENS = 8
_SHARING_A_HEAD = (1, 68, 4, 12, 20)
# The topologies that are made for operations of their own.
_OWN: dict[str, type[Operations]] = {"extreme": Extremes, "crossed": Crossings}
_OWN |= dict.fromkeys(("glm-rows", "qwen-rows", "deepseek-rows"), Sparse)


def check_arithmetic(
    tested: DirtyStore, case: Case, steps: Iterable[Stepped], *, narrows: bool
) -> None:
    """Both stores run the same operations on the steps, if it `narrows` also from narrow dtypes."""
    kind = _OWN.get(case.topology.name or "", _Ordinary)
    runs = [
        kind(case, dirty, tested, Arguments(dirty.device, narrows))
        for dirty in (tested, tested.twin())
    ]
    for stepped in steps:
        where, judged = Whereabouts(tested.plan, stepped), []
        results = (run.results(stepped) for run in runs)
        for (name, working, got), (*_, expected) in zip(*results, strict=True):
            compare("store", name, stepped.subject, expected, got, where, working)
            judged.append((name, expected, got, working))
        for name, expected, got, working in judged:
            when = f"{stepped.subject}, after later operations"
            compare("store", name, when, expected, got, where, working)


class _Ordinary(Operations):
    """Numbers near 1, in shapes that outgrow a kernel's tiles."""

    def _pooled_keys(self) -> Results:
        """Then with a large part in common: the scores are exact, and differ in their last bits."""
        count = sum(end // 2 for _, end in self._spans)
        yield from selected(self._select(Pooled(self._draw.whole(count, 20), 2), 20))
        close = torch.randint(5, (count, 32), generator=self._draw.random).float()
        close[:, 0] = 2**17
        yield from selected(self._select(Pooled(self._draw.given(close), 2), 32))

    def _paged(self, cache: PagedCache, slot: PagedSlot) -> Results:
        store, draw = self._store, self._draw
        count, width = len(self._new_rows(cache.tokens_per_row)), heads(cache) * head_width(cache)
        numbers = draw.normal if "float" in cache.dtype else draw.whole
        rows = numbers(count, width, narrow=getattr(torch, cache.dtype))
        if any(part.scale_group and part.scale == "float32" for part in cache.parts):
            # Away from every tie, which the last bit of such a scale would decide.
            kept = decode(cache, encode(cache, rows.cpu().reshape(-1, head_width(cache))))
            rows = draw.given(kept.view(count, width), getattr(torch, cache.dtype))
        if cache.keep in ("all", "ring"):
            gates = width // 4 * 2
            yield Result(
                "mean pool", store.pool(slot, rows, Pooling(2 + self._steps % 2)), by_token=False
            )
            yield Result(
                "gated pool",
                store.pool(slot, rows, Pooling(2, draw.normal(2, gates))),
                by_token=False,
            )
            long = 18 if cache.keep == "all" and max(end for _, end in self._spans) >= 36 else 2
            overlapping = Pooling(long, draw.normal(long, gates), overlap=True, again=long - 2)
            yield Result("overlapping pool", store.pool(slot, rows, overlapping), by_token=False)
            if self._tokens <= _FEW_TOKENS:
                shortest = Pooling(1, draw.normal(1, gates), overlap=True)
                yield Result(
                    "overlapping pool of single rows",
                    store.pool(slot, rows, shortest),
                    by_token=False,
                )
        store.write(slot, rows)
        if cache.keep != "ring" and self._tokens <= MOST_READING:
            yield from self._attend(cache, slot)

    def _attend(self, cache: PagedCache, slot: PagedSlot) -> Results:
        store, turn, reading = self._store, self._steps + cache.layer, Reading(slot)
        shares = _SHARING_A_HEAD if self._tokens <= _FEW_TOKENS else (2, 3)
        query_heads = heads(cache) * shares[turn % len(shares)]
        narrow = torch.float16 if cache.dtype == "float16" else torch.bfloat16
        queries = self._draw.normal(self._tokens, query_heads, key_dim(cache), narrow=narrow)
        sinks = self._draw.normal(query_heads)
        value_dim = cache.dim - 3 if isinstance(cache, LatentCache) else None
        yield Result("attend", store.attend(queries, [reading], 0.3, None, value_dim))
        if self._tokens > _FEW_TOKENS:
            return
        readings = [reading, reading]
        if "float" not in cache.dtype:  # whole numbers, so that no rounding decides a selection
            is_padded = row_bytes(cache) > head_width(cache) * DTYPE_BYTES[cache.dtype]
            selection = self._select(slot, head_width(cache) * (1 if is_padded else heads(cache)))
            yield from selected(selection)
            readings[1] = Reading(slot, _with_idle_tokens(selection))
        yield Result("attend with sinks", store.attend(queries, readings, 0.3, sinks))

    def _select(self, keys: PagedSlot | Pooled, width: int) -> Selection:
        """Weights and products of both signs, and a k below and above what a token sees."""
        queries = self._draw.whole(self._tokens, 3, width, least=-2)
        weights = self._draw.whole(self._tokens, 3, least=-1)
        return self._store.select(keys, queries, weights, (2, 70)[self._steps % 2])

    def _state(self, cache: StateCache, slot: RecurrentSlot, number: int) -> Results:
        tensor, draw = cache.tensors[number], self._draw
        if len(tensor.shape) == 3:
            count, keys, values = tensor.shape
            decays = keys if cache.layer else 1  # one for each key, or one for the head
            shapes = [(self._tokens, count, n) for n in (keys, keys, values, decays, 1)]
            q, k, v, decay, beta = (torch.randn(s, generator=draw.random) for s in shapes)
            gate = beta[..., 0].bfloat16().float()  # a model's is 16-bit until its sigmoid
            inputs = q, k / keys**0.5 / 2, v, -decay.abs() / 8, gate.sigmoid()
            yield Result("delta", self._store.delta(slot, number, *map(draw.given, inputs)))
        else:
            taps = torch.randn(self._tokens, prod(tensor.shape[:-1]), generator=draw.random)
            if tensor.dtype == "int64":  # too long for a float32
                taps = (taps * 100).long() * 2**30 + 1
            yield self._history(cache, slot, number, draw.given(taps))


def _with_idle_tokens(selection: Selection) -> Selection:
    """Every third token reads nothing, though it may see rows."""
    rows, counts = selection.rows.clone(), selection.counts.clone()
    rows[1::3], counts[1::3] = 0, 0
    return Selection(rows, counts)
