"""Backends with one fault each, loaded by the tests as plug-ins."""

from dataclasses import replace

import torch

from multikv_contract import Unsupported
from multikv_reference import ReferenceBackend, store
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


class DropsStateBetweenChunks:
    class Store(store.RowStore):
        def _state(self, pages, tensor, token):
            state = super()._state(pages, tensor, token)
            is_chunk = self._step.ends[token.chunk] - token.position > 1
            return torch.zeros(state.shape) if is_chunk else state

    def store(self, *arguments):
        return self.Store(*arguments)


class ReadsPastTheEnd:
    class Store(store.RowStore):
        def attend(self, queries, readings, *arguments):
            tokens = self._tokens
            # The last token of each sequence looks one row further, if its block has one.
            size = min(self._paged[reading.slot].group.block_tokens for reading in readings)
            self._tokens = [
                token._replace(position=end) if token.position + 1 == end and end % size else token
                for token in tokens
                for end in [self._step.ends[token.chunk]]
            ]
            try:
                return super().attend(queries, readings, *arguments)
            finally:
                self._tokens = tokens

    def store(self, *arguments):
        return self.Store(*arguments)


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
