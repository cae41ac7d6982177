"""Backends with one fault each, loaded by the tests as plug-ins."""

from dataclasses import replace

from multikv_contract import Unsupported
from multikv_reference import ReferenceBackend
from multikv_reference.index import ScanningIndex


class CountsOnlyPagedGroups:
    def index(self, topology, plan):
        index = ScanningIndex(topology, plan)
        index.num_groups = index.num_paged_groups
        return index


class FlatIndexAsSlot:
    def index(self, topology, plan):
        index = ScanningIndex(topology, plan)
        index.entries = [
            replace(entry, slot=type(entry.slot)(flat)) if entry.payload == "paged" else entry
            for flat, entry in enumerate(index.entries)
        ]
        return index


class OneGroupForEachCache:
    def plan(self, topology, options):
        alone = replace(topology, groups=tuple((cache.name,) for cache in topology.caches))
        return ReferenceBackend().plan(alone, replace(options, policy="published"))


class Crashes:
    name = "<script>alert(1)</script> ``` \x1b[2J"

    def plan(self, topology, options):
        raise RuntimeError("<b>no</b> ``` \x1b[31m")


class SkipsEverything:
    levels = ("plan",)

    def plan(self, topology, options):
        raise Unsupported("not today")
