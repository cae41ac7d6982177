"""A store's arithmetic against the reference's, on random numbers.

Tags are exact in every dtype and need no scale, gate or decay, so they judge none of these.
"""

from collections.abc import Iterator
from math import prod

import torch
from torch import Tensor

from multikv_conformance.backends.candidate import REFERENCE
from multikv_conformance.judges.allocate import Stepped
from multikv_conformance.judges.dirty import DirtyStore
from multikv_conformance.judges.finding import mismatch
from multikv_conformance.judges.replay import steps
from multikv_conformance.judges.tags import key_dim
from multikv_conformance.judges.trial import Trial
from multikv_contract import LatentCache, PagedCache, Pooled, Pooling, Reading, StateCache, Topology
from multikv_reference.sizes import head_width, heads

TOLERANCE = 1e-3
_RULE = f"Arithmetic is float32, within {TOLERANCE}, on numbers rounded to the cache's dtype."
Results = Iterator[tuple[str, Tensor]]


def check_arithmetic(trial: Trial) -> None:
    """Both stores run the same operations on the case's steps."""
    case, backends = trial.case, (trial.candidate.backend, REFERENCE)
    runs = [
        _Run(DirtyStore(b, case.topology, case.options, trial.plan), b.device) for b in backends
    ]
    for _, stepped in steps(trial):
        results = (run.results(case.topology, stepped) for run in runs)
        for (name, (what, got)), (_, (_, expected)) in zip(*results, strict=True):
            field, got = f"{what} at {stepped.subject}", got.cpu()
            forms = [(list(result.shape), result.dtype) for result in (expected, got)]
            if forms[0] != forms[1]:
                raise mismatch("store", name, f"{field}, form", forms[0], forms[1], _RULE)
            errors = (got.double() - expected.double()).abs()
            for place in map(tuple, (~(errors <= TOLERANCE)).nonzero()[:1].tolist()):
                wanted, given = expected[place].item(), got[place].item()
                raise mismatch("store", name, f"{field}, {list(place)}", wanted, given, _RULE)


class _Run:
    def __init__(self, dirty: DirtyStore, device: str) -> None:
        self._dirty, self._store, self._device = dirty, dirty.store, device
        self._random = torch.Generator().manual_seed(0)

    def results(
        self, topology: Topology, stepped: Stepped
    ) -> Iterator[tuple[str, tuple[str, Tensor]]]:
        self._dirty.begin(stepped)
        self._spans = list(zip(stepped.step.starts, stepped.step.ends, strict=True))
        self._tokens = sum(end - start for start, end in self._spans)
        for cache in topology.caches:
            own = self._state(cache) if isinstance(cache, StateCache) else self._paged(cache)
            yield from ((cache.name, result) for result in own)
        keys = Pooled(self._whole(sum(end // 2 for _, end in self._spans), 4), 2)
        queries, weights = self._whole(self._tokens, 2, 4) - 2, self._whole(self._tokens, 2) - 1
        selection = self._store.select(keys, queries, weights, 2)
        yield "pooled keys", ("selected rows", selection.rows)
        yield "pooled keys", ("selected counts", selection.counts)

    def _paged(self, cache: PagedCache) -> Results:
        store, slot = self._store, self._dirty.index.resolve(cache.name).paged
        run, width = cache.tokens_per_row, heads(cache) * head_width(cache)
        count = sum(end // run - start // run for start, end in self._spans)
        rows = (self._normal if "float" in cache.dtype else self._whole)(count, width)
        if cache.keep in ("all", "ring"):
            bias = self._normal(2, 4)
            yield "mean pool", store.pool(slot, rows, Pooling(3))
            yield "gated pool", store.pool(slot, rows, Pooling(2, bias))
            yield "overlapping pool", store.pool(slot, rows, Pooling(2, bias, overlap=True))
        store.write(slot, rows)
        if cache.keep != "ring":
            queries = self._normal(self._tokens, 2 * heads(cache), key_dim(cache))
            sinks = self._normal(2 * heads(cache))
            value_dim = cache.dim - 3 if isinstance(cache, LatentCache) else None
            yield "attend", store.attend(queries, [Reading(slot)], 0.3, None, value_dim)
            yield "attend with sinks", store.attend(queries, [Reading(slot)] * 2, 0.3, sinks)

    def _state(self, cache: StateCache) -> Results:
        store, slot = self._store, self._dirty.index.resolve(cache.name).recurrent
        for number, tensor in enumerate(cache.tensors):
            if len(tensor.shape) == 3:
                count, keys, values = tensor.shape
                decays = keys if cache.layer else 1  # one for each key, or one for the head
                widths = (keys, keys, values, decays, 1)
                q, k, v, decay, beta = (self._normal(self._tokens, count, n) for n in widths)
                inputs = q, k / keys, v, -decay.abs(), beta[..., 0].sigmoid()
                yield "delta", store.delta(slot, number, *inputs)
            else:
                taps = self._normal(self._tokens, prod(tensor.shape[:-1]))
                if tensor.dtype == "int64":  # too long for a float32
                    taps = (taps * 100).long() * 2**30 + 1
                yield "taps", store.taps(slot, number, taps)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self._device)

    def _whole(self, *shape: int) -> Tensor:
        return torch.randint(5, shape, generator=self._random).float().to(self._device)
