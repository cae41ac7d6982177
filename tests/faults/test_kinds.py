"""Faults that are not on the list: each is caught, diagnosed, and shrunk to a small case."""

from dataclasses import replace

import pytest

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.cases.shrink import is_small, shrink
from multikv_conformance.judges.overlap import first_overlap
from multikv_conformance.runner.trial import Trial
from multikv_conformance.suite.catalogue import catalogue
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import (
    Case,
    Container,
    LatentCache,
    Options,
    PagedSlot,
    RecurrentSlot,
    Topology,
    Unsupported,
)
from multikv_reference import ReferenceBackend
from multikv_reference.allocate import ListAllocator
from multikv_reference.index import ScanningIndex
from multikv_reference.plan import plan
from multikv_reference.store import RowStore

WINDOW = {"keep": "window", "span": 8, "stride_align": 96}


def unaligned_stride(topology, options):
    right = plan(topology, options)
    width = max(sum(right.pages[name].bytes for name in group.caches) for group in right.groups)
    return replace(right, pages={n: replace(p, stride=width) for n, p in right.pages.items()})


def block_zero_left_out(topology, options):
    right = plan(topology, options)
    return replace(right, num_blocks=right.num_blocks and right.num_blocks - 1)


def window_reserves_all(topology, options):
    right = plan(topology, options)
    whole = [-(-options.max_len // group.block_tokens) for group in right.groups]
    pairs = zip(right.groups, whole, strict=True)
    groups = (replace(g, blocks_per_request=n) if g.span else g for g, n in pairs)
    return replace(right, groups=tuple(groups))


class LayerAsSlot(ScanningIndex):
    def __init__(self, topology, plan):
        super().__init__(topology, plan)
        self.entries = [replace(e, slot=type(e.slot)(e.layer)) for e in self.entries]


class StatesInFlatOrder(ScanningIndex):
    def __init__(self, topology, plan):
        super().__init__(topology, plan)
        slots = map(RecurrentSlot, range(self.size))
        self.entries = [
            e if e.payload == "paged" else replace(e, slot=next(slots)) for e in self.entries
        ]


class ColumnByAnotherSize(ListAllocator):
    def step(self, chunks):
        step = super().step(chunks)
        sizes = [group.block_tokens for group in self._groups]
        for number, group in enumerate(self._groups):
            for token, at in enumerate(range(step.starts[0], step.ends[0])):
                if group.keep == "all":
                    block = step.tables[number][0, at // max(sizes)]
                    step.slots[number][token] = block * sizes[number] + at % sizes[number]
        return step


class HashOfOneBlock(ListAllocator):
    def _key(self, group, prefix):
        return group, (len(prefix), *prefix[-self._groups[group].block_tokens :])


class TokensAsBytes(ListAllocator):
    def _key(self, group, prefix):
        return group, tuple(token % 256 for token in prefix)


class PreemptionKeepsDrafts(ListAllocator):
    def preempt(self, request):
        tokens = self._known(request).tokens
        super().preempt(request)
        self._requests[request] = replace(self._requests[request], tokens=tokens)


class RowsWithoutPadding(RowStore):
    def __init__(self, topology, plan, index, memory):
        super().__init__(topology, plan, index, memory)
        dense = (replace(p, cache=replace(p.cache, row_bytes=None)) for p in self._paged)
        self._paged = Container(PagedSlot, dense)


def test_an_overlap_that_the_layout_prescribes_is_no_failure_of_a_large_search():
    caches = tuple(
        LatentCache(
            name=str(n), layer=n, dim=8, dtype="uint8", block_tokens=4, **({}, WINDOW)[n % 2]
        )
        for n in range(10)
    )
    options = Options(policy="optimal", layout="layer", memory_bytes=2**20, max_len=40)
    case = Case(topology=Topology(name="t", caches=caches), options=options)
    trial = Trial(case, load_candidate(("--backend", "optimized:numba")))
    with pytest.raises(Unsupported, match="overlaps these pages"):
        trial.run("plan")
    assert first_overlap(trial.plan)


def first_failure(level, method, part):
    backend = ReferenceBackend()
    setattr(backend, method, part)
    candidate = Candidate(Completed(backend, "faulty"), ("--backend", "faulty"))
    for check in catalogue(candidate, Settings((), levels=(level,))):
        try:
            if level != "store" or check.row == "awkward":
                check.run()
        except Unsupported:
            continue
        except Mismatch as failure:
            return shrink(failure, Trial(failure.case, candidate).failure_of)
    pytest.fail("the fault was missed")


@pytest.mark.parametrize(
    ("level", "method", "part", "words"),
    [
        ("plan", "plan", unaligned_stride, "is this cache's declared page|the unpadded stride"),
        ("plan", "plan", block_zero_left_out, "the blocks without block 0"),
        ("plan", "plan", window_reserves_all, "the need of a group without span"),
        ("index", "index", LayerAsSlot, "this cache's layer number"),
        ("index", "index", StatesInFlatOrder, "by ascending layer"),
        ("allocate", "allocator", ColumnByAnotherSize, "'s blocks of"),
        ("allocate", "allocator", HashOfOneBlock, "Blocks are taken and released"),
        ("allocate", "allocator", TokensAsBytes, "lacks these"),
        ("allocate", "allocator", PreemptionKeepsDrafts, "A hit is the longest prefix"),
        ("store", "store", RowsWithoutPadding, "is not at its address"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_unlisted_fault(level, method, part, words):
    failure = first_failure(level, method, part)
    assert failure.finding.level == level
    assert any(word in str(failure) for word in words.split("|")), failure
    assert is_small(replace(failure.case, miniature=None))
