"""Each operation on numbers at the ends of the range that real models reach.

Each head or channel has a range of its own, so one call covers them all. Large numbers are powers
of two apart from ordinary ones, so that the order of a float32 sum does not decide a result.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from multikv_conformance.judges.arguments import rounded
from multikv_conformance.judges.operations import Operations, Result, Results, selected
from multikv_conformance.judges.tags import key_dim
from multikv_contract import (
    KvCache,
    PagedCache,
    PagedSlot,
    Pooled,
    Pooling,
    Reading,
    RecurrentSlot,
    StateCache,
)


class _Logits(NamedTuple):
    """A softmax whose logits lie about `spread` from `common`."""

    spread: float
    common: float
    sink: float

    @property
    def unit(self) -> float:
        """A float32 logit has fewer bits after its point the larger it is."""
        return max(abs(self.common) / 2048, 1)

    def __str__(self) -> str:
        return f"logits of {self.common:g} ± {self.spread:g}"


_SOFTMAXES = (
    _Logits(30, 0, 0),
    _Logits(1, 256, 256),
    _Logits(1, -256, -256),
    _Logits(1, -256, 0),
    _Logits(0, -65536, -1e9),
    _Logits(0, 65536, -1e4),
    _Logits(1, 0, 1e4),
    _Logits(1e-30, 0, -1e9),
)
_FIRST_OF_KEY, _SCALE = 16, 0.25
# Below the range of float16, inside it, and above it.
_SIZES = torch.tensor([2.0**-30, 1.0, 2.0**17])
# For each head of the delta rule: the least log decay, and the betas that its tokens take in turn.
_DELTAS = ((-30.0, (1.0, 0.5)), (-4e-4, (1.0, 2.0, 0.0, 1e-6)), (-1.0, (0.0, 2.0, 1.0)))
# The factor of a token's queries, and the weights of its two heads.
_SCORES = (
    (2.0**-40, (1.0, 2.0)),
    (2.0**17, (-(2.0**17), -(2.0**18))),
    (2.0**17, (2.0**10, 2.0**9)),
    (1.0, (0.0, -0.0)),
    (1.0, (-1.0, 0.0)),
)


class Extremes(Operations):
    """A ring is only read back, compressed rows are selected from, and others are attended to."""

    def _paged(self, cache: PagedCache, slot: PagedSlot) -> Results:
        if cache.keep == "ring":
            yield from self._round(cache, slot)
        elif cache.tokens_per_row > 1:
            count = len(self._new_rows(cache.tokens_per_row))
            self._store.write(slot, self._keys(count, key_dim(cache)))
            yield from self._select(slot, key_dim(cache))
        else:
            yield from self._attend(cache, slot)

    def _round(self, cache: PagedCache, slot: PagedSlot) -> Results:
        """Runs of two equal rows, whose mean is exact. The step's first run is an earlier one."""
        edges, rows = self._edges(cache.dtype, key_dim(cache))
        rows = self._draw.given(rows.float())
        yield _kept("write, then pool", self._store.pool(slot, rows, Pooling(2, again=2)), edges)
        self._store.write(slot, rows)

    def _attend(self, cache: PagedCache, slot: PagedSlot) -> Results:
        store, draw, dim = self._store, self._draw, key_dim(cache)
        rows, sizes = self._random(self._tokens, dim), torch.ones(dim)
        rows[:, 0] = _FIRST_OF_KEY
        if isinstance(cache, KvCache):
            sizes = _sizes(cache.value_dim)
            rows = torch.cat([rows, (self._random(self._tokens, len(sizes)) + 1) * sizes], dim=1)
        rows = draw.given(rows)
        if not isinstance(cache, KvCache):
            yield self._pool(slot, rows)
        store.write(slot, rows)

        spreads, commons, sinks = torch.tensor(_SOFTMAXES).T
        queries = self._random(self._tokens, len(_SOFTMAXES), dim) * spreads[:, None]
        queries[..., 0] = commons / _FIRST_OF_KEY / _SCALE
        queries = draw.given(queries, torch.float16 if cache.dtype == "float16" else torch.bfloat16)
        unit = torch.tensor([softmax.unit for softmax in _SOFTMAXES])[:, None] * sizes
        readings, inputs = [Reading(slot)], tuple(map(str, _SOFTMAXES))
        yield Result("attend", store.attend(queries, readings, _SCALE), unit, inputs)
        got = store.attend(queries, readings, _SCALE, draw.given(sinks))
        inputs = tuple(f"{softmax}, and a sink of {softmax.sink:g}" for softmax in _SOFTMAXES)
        yield Result("attend with sinks", got, unit, inputs)

    def _pool(self, slot: PagedSlot, rows: Tensor) -> Result:
        """The bias moves the gates, and masks one member of a run in the last channel."""
        count = rows.shape[1] // 4
        softmaxes = [_SOFTMAXES[(1 + n) % len(_SOFTMAXES)] for n in range(count)]
        spreads, commons, _ = torch.tensor(softmaxes * 2).T
        bias = self._random(2, 2 * count) * spreads + commons
        bias[0, -1] = -1e9
        got = self._store.pool(slot, rows, Pooling(2, self._draw.given(bias), True, again=2))
        unit = torch.tensor([softmax.unit for softmax in softmaxes])
        return Result("overlapping pool", got, unit, tuple(map(str, softmaxes)), by_token=False)

    def _pooled_keys(self) -> Results:
        yield from self._select(Pooled(self._keys(sum(e // 2 for _, e in self._spans), 8), 2), 8)

    def _keys(self, count: int, width: int) -> Tensor:
        """Up to 448, where float8_e4m3fn ends."""
        return self._draw.given(self._whole(count, width) * 224)

    def _select(self, keys: PagedSlot | Pooled, width: int) -> Results:
        """Scores that are tiny, huge, far below zero, and all zero, of either sign."""
        turns = [_SCORES[(self._steps + n) % len(_SCORES)] for n in range(self._tokens)]
        factors, weights = (torch.tensor(part) for part in zip(*turns, strict=True))
        queries = self._draw.given(self._whole(self._tokens, 2, width) * factors[:, None, None])
        yield from selected(self._store.select(keys, queries, self._draw.given(weights), 9))

    def _state(self, cache: StateCache, slot: RecurrentSlot, number: int) -> Results:
        tensor = cache.tensors[number]
        if len(tensor.shape) == 3:
            yield self._delta(slot, number, tensor.shape, by_key=cache.layer % 2 == 1)
        else:
            edges, values = self._edges(tensor.dtype, tensor.shape[0])
            got = self._store.taps(slot, number, self._draw.given(values))
            yield _kept("taps", got, edges)._replace(by_token=True)

    def _delta(
        self, slot: RecurrentSlot, number: int, shape: tuple[int, ...], by_key: bool
    ) -> Result:
        """Keys have length 1, as in every model, or 0. The last head repeats one, as text does."""
        (_, dim, width), positions = shape, torch.tensor(self._new_rows())
        queries, keys = normalize(self._random(2, self._tokens, len(_DELTAS), dim), dim=3)
        keys[:, -1], keys[positions % 16 == 5] = dim**-0.5, 0
        values = self._random(self._tokens, len(_DELTAS), width) * _sizes(width)
        decays = torch.rand(*keys.shape[:2], dim if by_key else 1, generator=self._draw.random)
        decays *= torch.tensor([least for least, _ in _DELTAS])[:, None]
        decays[positions % 8 == 3], decays[positions == 20, 0] = 0, -200
        beta = torch.stack([torch.tensor(own)[positions % len(own)] for _, own in _DELTAS], dim=1)
        given = map(self._draw.given, (queries, keys, values, decays, beta))
        inputs = tuple(f"log decays near {least / 2:g}, betas of {own}" for least, own in _DELTAS)
        return Result("delta", self._store.delta(slot, number, *given), _sizes(width), inputs)

    def _edges(self, dtype: str, width: int) -> tuple["_Edges", Tensor]:
        """An edge for each channel, and [tokens, width], where every other pair has the twins."""
        edges = _Edges.of(getattr(torch, dtype), width)
        if self._draw.working != "float32" and "float" in dtype:
            numbers = rounded(edges.numbers, self._draw.working)
            numbers[numbers > edges.largest] *= 2  # rounding took them just past the end
            edges = _Edges(numbers, -numbers, edges.largest)
        is_twin = torch.tensor(self._new_rows())[:, None] // 2 % 2 == 1
        return edges, torch.where(is_twin, edges.twins, edges.numbers)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._draw.random)

    def _whole(self, *shape: int) -> Tensor:
        return torch.randint(-2, 3, shape, generator=self._draw.random).float()


class _Edges(NamedTuple):
    """The numbers at which rounding to a dtype goes wrong, and a twin of each at the other end."""

    numbers: Tensor
    twins: Tensor
    largest: float

    @staticmethod
    def of(dtype: torch.dtype, width: int) -> "_Edges":
        if not dtype.is_floating_point:
            whole = torch.iinfo(dtype)
            wholes = [
                n for n in (127, 128, 2**24 + 1, 2**31, 2**32 + 1, 2**53 + 1) if n < whole.max
            ]
            numbers = torch.tensor([whole.max, *wholes]).repeat(width)[:width]
            return _Edges(numbers, -numbers - 1 if whole.min else whole.max - numbers, whole.max)
        info = torch.finfo(dtype)
        step, largest, normal = info.eps, min(info.max, 2.0**40), max(info.tiny, 2.0**-40)
        ends = [largest * factor for factor in (1, 1 + step / 8, 0.6, 1.25, 64)]
        subnormal = [normal * step * factor for factor in (0.5, 0.75, 1, 1.5, 2.5)]
        halves = [1 + step / 2, 1 + 3 * step / 2, 1 + step / 2 + 2**-20, 2 - step / 4]
        edges = [*ends, *subnormal, *halves, normal, normal * (1 - step / 4)]
        numbers = torch.tensor(edges).repeat(width)[:width]
        return _Edges(numbers, -numbers, info.max)


def _kept(what: str, got: Tensor, edges: _Edges) -> Result:
    """What overflows may become the largest number, infinity or NaN: GPUs and torches differ."""
    overflows = edges.numbers.double() > 1.2 * edges.largest
    if got.is_floating_point() and got.shape[1:2] == overflows.shape:
        got = got.cpu().clone()
        got[:, overflows] = got[:, overflows].abs().nan_to_num(torch.inf).clamp(max=edges.largest)
    pairs = zip(edges.numbers.tolist(), edges.twins.tolist(), strict=True)
    return Result(what, got, 0, tuple(f"{one} or {twin}" for one, twin in pairs), by_token=False)


def _sizes(width: int) -> Tensor:
    return _SIZES.repeat(width)[:width]
