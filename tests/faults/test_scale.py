"""Unlisted faults that no miniature shows: a narrow integer, a fixed array, a loose name."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.suite.catalogue import catalogue
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import FlatIndex, Selection
from multikv_reference import ReferenceBackend
from multikv_reference.allocate import ListAllocator
from multikv_reference.arithmetic import row_scores
from multikv_reference.index import ScanningIndex
from multikv_reference.plan import plan
from multikv_reference.store import RowStore


def narrow_strides(topology, options):
    right = plan(topology, options)
    pages = {name: replace(page, stride=page.stride % 2**32) for name, page in right.pages.items()}
    return replace(right, pages=pages)


def finding_by(is_match):
    class Index(ScanningIndex):
        def find(self, name):
            found = (flat for flat, entry in enumerate(self.entries) if is_match(name, entry.name))
            return next(map(FlatIndex, found), None) or super().find(name)

    return Index


def slots_as_bytes(topology, plan):
    index = ScanningIndex(topology, plan)
    index.entries = [replace(e, slot=type(e.slot)(e.slot.value % 256)) for e in index.entries]
    return index


def empty_groups_counted(topology, plan):
    index = ScanningIndex(topology, plan)
    index.num_groups = index.num_published_groups
    return index


def filing_under(key):
    class Allocator(ListAllocator):
        def _key(self, group, prefix):
            return group, (len(prefix), *key(prefix))

    return Allocator


def spoiling(field, change):
    class Allocator(ListAllocator):
        def step(self, chunks):
            step = super().step(chunks)
            for array in getattr(step, field):
                change(array)
            return step

    return Allocator


def reading(block):
    class Store(RowStore):
        def _block(self, pages, chunk, column):
            return block(super()._block, pages, chunk, column)

    return Store


class AssumesContiguous(RowStore):
    def write(self, slot, rows):
        super().write(slot, rows.as_strided(rows.shape, (rows.shape[1], 1)))


class KeepsOneOutput(RowStore):
    def taps(self, *arguments):
        getattr(self, "out", arguments[-1].clone()).zero_()
        self.out = super().taps(*arguments)
        return self.out


class ClearsItsInput(RowStore):
    def write(self, slot, rows):
        super().write(slot, rows)
        rows.zero_()


class RanksInBfloat16(RowStore):
    def select(self, keys, queries, weights, k):
        with patch("multikv_reference.store.row_scores", rounded_scores):
            return super().select(keys, queries, weights, k)


def rounded_scores(*given):
    return torch.tensor(row_scores(*given)).bfloat16().tolist()


class ReadsAtLeastOneRow(RowStore):
    def attend(self, queries, readings, *arguments):
        blank = torch.zeros(len(queries), 1, 1), torch.zeros(len(queries), 1)

        def fixed(reading):
            rows, counts = reading.selection.rows, reading.selection.counts
            sees = self.select(reading.slot, *blank, 1).counts
            return replace(reading, selection=Selection(rows, counts.maximum(sees)))

        readings = [fixed(reading) if reading.selection else reading for reading in readings]
        return super().attend(queries, readings, *arguments)


class WritesOneTile(RowStore):
    def write(self, slot, rows):
        rows = rows.clone()
        rows[:, 2048:] = 0
        super().write(slot, rows)


UNLISTED = {
    "32-bit strides": ("vast/plan", narrow_strides),
    "names by their end": ("many/index", finding_by(str.endswith)),
    "names in any case": ("many/index", finding_by(lambda a, b: a.lower() == b.lower())),
    "names by their start": ("many/index", finding_by(lambda a, b: a[:127] == b[:127])),
    "8-bit slots": ("many/index", slots_as_bytes),
    "empty groups": ("awkward/index/empty-group", empty_groups_counted),
    "16-bit tokens": ("long/allocate", filing_under(lambda prefix: (t % 2**16 for t in prefix))),
    "a hash of the start": ("long/allocate", filing_under(lambda prefix: prefix[:256])),
    "a hash of the end": ("long/allocate", filing_under(lambda prefix: prefix[-256:])),
    "32-bit slots": ("vast/allocate", spoiling("slots", lambda slots: slots.__imod__(2**32))),
    "64 requests": ("vast/allocate", spoiling("tables", lambda table: table[64:].fill(0))),
    "128 columns": ("long/allocate", spoiling("tables", lambda table: table[:, 128:].fill(0))),
    "64 chunks": ("awkward/store/crowd", reading(lambda at, p, chunk, c: at(p, chunk % 64, c))),
    "8-bit blocks": ("long/store", reading(lambda at, *place: at(*place) % 256)),
    "strided rows": ("awkward/store/arithmetic", AssumesContiguous),
    "a reused result": ("awkward/store/arithmetic", KeepsOneOutput),
    "a changed argument": ("awkward/store/arithmetic", ClearsItsInput),
    "16-bit scores": ("awkward/store/arithmetic", RanksInBfloat16),
    "an empty selection": ("awkward/store/arithmetic", ReadsAtLeastOneRow),
    "2,048 numbers": ("broad/store", WritesOneTile),
}


@pytest.mark.parametrize(("case", "part"), UNLISTED.values(), ids=UNLISTED)
def test_the_default_suite_catches(case, part):
    level, backend = case.split("/")[1], ReferenceBackend()
    setattr(backend, level.replace("allocate", "allocator"), part)
    candidate = Candidate(Completed(backend, "faulty"), ("--backend", "faulty"))
    checks = catalogue(candidate, Settings((), levels=(level,)))
    with pytest.raises(Mismatch) as failure:
        [check.run() for check in checks if check.case.startswith(case)]
    assert (failure.value.finding.level, failure.value.finding.subject != "error") == (level, True)
