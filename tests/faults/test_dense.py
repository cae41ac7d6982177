"""Faults of dense attention and of borrowing, which only the Gemma miniature's logits show."""

from dataclasses import replace

import pytest
import torch

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.runner.named import Named
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import KvCache
from multikv_models.miniatures import MINIATURES
from multikv_reference import ReferenceBackend
from multikv_reference.index import ScanningIndex
from multikv_reference.store import RowStore

OTHERS = ["glm-miniature", "qwen-miniature", "deepseek-miniature"]


class DenseKernel(RowStore):
    """As in most engines, keys and values with no selection have a kernel of their own."""

    def attend(self, queries, readings, *rest):
        cache = self._paged[readings[0].slot].cache
        if isinstance(cache, KvCache) and readings[0].selection is None:
            return self.dense(cache, queries, readings, *rest)
        return super().attend(queries, readings, *rest)


class HeadsInTurn(DenseKernel):
    """Query head h reads the cache's head h % heads."""

    def dense(self, cache, queries, *rest):
        order = (torch.arange(queries.shape[1]) % cache.heads).argsort(stable=True)
        return RowStore.attend(self, queries[:, order], *rest)[:, order.argsort()]


class ValuesFirst(DenseKernel):
    """A head's first half is read as its value, and its second as its key."""

    def dense(self, cache, *arguments):
        def swapped(*place):
            halves = RowStore._rows(self, *place).unflatten(1, (cache.heads, 2, -1))
            return halves.flip(2).flatten(1)

        self._rows = swapped
        result = RowStore.attend(self, *arguments)
        del self._rows
        return result


def window_longer_by(tokens):
    def store(topology, *rest):
        caches = tuple(
            replace(c, span=c.span + tokens) if isinstance(c, KvCache) and c.keep == "window" else c
            for c in topology.caches
        )
        return RowStore(replace(topology, caches=caches), *rest)

    return store


def borrowing_from_first(keep):
    """A borrower gets the first cache of its owner's kind, where the last is right."""

    def index(topology, plan):
        alike = [cache.name for cache in topology.caches if getattr(cache, "keep", None) == keep]
        borrows = {
            n: alike[0] if owner in alike else owner for n, owner in topology.borrows.items()
        }
        return ScanningIndex(replace(topology, borrows=borrows), plan)

    return index


def cache(layer):
    return f"model.layers.{layer}.self_attn.attn"


FAULTS = {
    "heads-in-turn": ({"store": HeadsInTurn}, f"layer 0 ({cache(0)})"),
    "values-first": ({"store": ValuesFirst}, f"layer 0 ({cache(0)})"),
    "window-too-long": ({"store": window_longer_by(1)}, f"layer 0 ({cache(0)})"),
    "window-too-short": ({"store": window_longer_by(-1)}, f"layer 0 ({cache(0)})"),
    "another-window-borrowed": (
        {"index": borrowing_from_first("window")},
        f"layer 4 ({cache(4)}, which borrows {cache(2)})",
    ),
    "another-full-cache-borrowed": (
        {"index": borrowing_from_first("all")},
        f"layer 5 ({cache(5)}, which borrows {cache(3)})",
    ),
}


def forward(parts, miniature, scenario):
    backend = ReferenceBackend()
    vars(backend).update(parts)
    named = Named(MINIATURES[miniature].topology, scenario=scenario, miniature=miniature)
    named.trial(Candidate(Completed(backend, "faulty"), ("--backend", "faulty"))).run("forward")


@pytest.mark.parametrize("fault", FAULTS)
def test_only_the_gemma_miniature_shows_the_fault(fault):
    """Even `short` shows it, which is all that Triton's interpreter runs."""
    parts, subject = FAULTS[fault]
    for other in OTHERS:
        forward(parts, other, "mixed")
    with pytest.raises(Mismatch) as failure:
        forward(parts, "gemma-miniature", "short")
    finding = failure.value.finding
    assert (finding.level, finding.subject) == ("forward", subject)
