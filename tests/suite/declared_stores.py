"""Stores that keep to what they declare, and stores that do not."""

from dataclasses import replace
from unittest.mock import patch

import torch

from multikv_contract import KvCache, StateCache, Unsupported
from multikv_reference import pages, store
from multikv_reference.store import RowStore


def turned(topology, rows=False, axes=0):
    """With every kv page head-major, or every tensor of so many axes transposed."""

    def change(cache):
        if isinstance(cache, StateCache):
            tensors = [replace(t, transposed=len(t.shape) == axes) for t in cache.tensors]
            return replace(cache, tensors=tuple(tensors))
        return replace(cache, head_major=rows) if isinstance(cache, KvCache) else cache

    return replace(topology, caches=tuple(map(change, topology.caches)))


def always(**layout):
    class Store(RowStore):
        def __init__(self, topology, *rest):
            super().__init__(turned(topology, **layout), *rest)

    return Store


def in_16_bits(base=RowStore, dtype=torch.bfloat16):
    """Attention as fused kernels do it: 16-bit operands, weights and results, float32 logits."""

    def attention(query, keys, values, sinks):
        query, keys, values = (x.to(dtype).float() for x in (query, keys, values))
        keys, values = (x.repeat_interleave(len(query) // x.shape[1], 1) for x in (keys, values))
        logits = torch.einsum("hd,rhd->hr", query, keys)
        logits = logits if sinks is None else torch.cat([logits, sinks[:, None]], 1)
        weights = logits.softmax(1)[:, : len(keys)].to(dtype).float()
        return torch.einsum("hr,rhd->hd", weights, values)

    class Store(base):
        def attend(self, *arguments):
            with patch.object(store, "attention", attention):
                return super().attend(*arguments).to(dtype)

    return Store


class WrongScale(RowStore):
    def attend(self, queries, readings, scale, *rest):
        return super().attend(queries, readings, scale * 1.25, *rest)


class OnlyAttends:
    """It has one operation, and refuses some of its calls."""

    kernel = "softmax_kernel"

    def __init__(self, *arguments):
        self.inner = RowStore(*arguments)

    def begin(self, step):
        self.inner.begin(step)

    def attend(self, queries, readings, *rest):
        if readings[0].selection is not None:
            raise Unsupported("it reads no selection")
        return self.inner.attend(queries, readings, *rest)


class AttendsBadly(OnlyAttends):
    def attend(self, *arguments):
        return super().attend(*arguments) + 1


class RefusesAll(OnlyAttends):
    def attend(self, *_):
        raise Unsupported("it has a day off")


class Misspelt(RowStore):
    def atend(self, *_):
        raise AssertionError


class PaddingWrites(RowStore):
    """A padding token keeps the slot of the last real one."""

    def write(self, slot, rows):
        if self._step.padding and len(rows) > self._step.padding:
            rows = rows.clone()
            rows[-self._step.padding - 1] = rows[-1]
        super().write(slot, rows)


class LeavesScales(RowStore):
    """A block's copy takes the numbers, and leaves the scales that stand after them."""

    def begin(self, step):
        kept = [
            (scales, scales.clone())
            for copy in step.copies
            for own in self._paged
            if own.group_id == copy.group and own.cache.scales_last
            for scales in pages._areas(own, copy.target)[1:]
        ]
        super().begin(step)
        for scales, old in kept:
            scales.copy_(old)


class DropsBias(RowStore):
    def convolve(self, slot, tensor, values, weight, bias=None, silu=False):
        return super().convolve(slot, tensor, values, weight, None, silu)


class FlipsWeight(RowStore):
    def convolve(self, slot, tensor, values, weight, *rest):
        return super().convolve(slot, tensor, values, weight.flip(1), *rest)
