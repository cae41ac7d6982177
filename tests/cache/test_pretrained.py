"""The check on real weights, tried on a miniature: it passes, and it can fail."""

import copy
from dataclasses import replace

import pytest
import torch
from own_configs import miniature_of
from pretrained import check

from multikv_optimized import OptimizedBackend

PROMPTS = [torch.tensor([[*range(3, 23), *range(start, start + 14)]]) for start in (50, 90)]


class NeverHits(OptimizedBackend):
    def allocator(self, plan, options):
        return super().allocator(plan, replace(options, prefix_caching=False))


class Scrambles(OptimizedBackend):
    def store(self, topology, plan, index, memory):
        store = super().store(topology, plan, index, memory)
        write = store.write
        store.write = lambda slot, rows: write(slot, -rows)
        return store


@pytest.mark.parametrize(
    ("backend", "faults"),
    [
        (OptimizedBackend, []),
        (NeverHits, ["no prefix was reused", "the request did not resume on its own blocks"]),
        (Scrambles, ["the tokens differ from transformers' own"]),
    ],
)
def test_the_second_prompt(backend, faults):
    model = copy.deepcopy(miniature_of("llama").model)
    assert list(check(model, backend("numba"), PROMPTS, new_tokens=8))[1][1] == faults
