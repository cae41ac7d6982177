"""The miniatures and scenarios really test what they are there for."""

from collections import Counter
from itertools import product

import pytest
import torch

from multikv_conformance.cases.features import FeatureCount
from multikv_conformance.cases.scenarios import SCENARIOS
from multikv_conformance.runner.named import Named
from multikv_conformance.runner.replay import stepped_sequences
from multikv_conformance.trace.driver import Driver
from multikv_models.forward import load_model
from multikv_models.miniatures import MINIATURES, TOP_ROWS
from multikv_reference.allocate import ListAllocator

SHALLOW = [name for name, miniature in MINIATURES.items() if not miniature.deep]
SPARSE = [name for name in MINIATURES if name != "gemma-miniature"]


@pytest.mark.parametrize("name", SPARSE)
def test_no_top_k_is_a_near_tie(name, monkeypatch):
    """Otherwise rounding could change a selection, and fail a correct backend."""
    miniature, margins, topk = MINIATURES[name], [], torch.Tensor.topk

    def watched(scores, k, **keywords):
        if k == TOP_ROWS and scores.shape[-1] > k:
            best = topk(scores, k + 1, dim=-1).values
            margins.extend((best[..., -2] - best[..., -1])[best[..., -1].isfinite()].tolist())
        return topk(scores, k, **keywords)

    sequences = set()
    for scenario in SCENARIOS:
        trial = Named(miniature.topology, scenario=scenario).trial()
        sequences.update(*stepped_sequences(trial.case, trial.plan))
    monkeypatch.setattr(torch.Tensor, "topk", watched)
    for tokens in sequences:
        if not any(other != tokens and other[: len(tokens)] == tokens for other in sequences):
            load_model(miniature).uncached_outputs(tokens)
    assert len(margins) > 50
    assert min(margins) > 2e-5


REACHES = {
    "chunked-prefill": ["chunked prefill"],
    "decode": ["decode"],
    "ragged": ["ragged batch", "decode", "chunked prefill"],
    "prefix-hit": ["hit on all", "hit over unequal blocks"],
    "eviction": ["eviction"],
    "fork": ["fork", "copy of all"],
    "preemption": ["preempt", "hit on resume"],
    "rollback": ["drafts accepted", "drafts rejected", "drafts partly accepted"],
    "mixed": ["hit on all", "fork", "resume", "drafts partly accepted", "ragged batch"],
}
ONLY = [
    ("glm-miniature", "snapshot", ["state snapshot", "hit on state"]),
    ("qwen-miniature", "snapshot", ["state snapshot", "hit on state"]),
    ("deepseek-miniature", "snapshot", ["hit on window", "window released"]),
    ("gemma-miniature", "snapshot", ["hit on window", "window released"]),
    ("glm-ring", "prefix-hit", ["hit on ring", "copy of ring", "ring wrapped"]),
    ("qwen-ring", "fork", ["copy of ring", "copy of state"]),
]


@pytest.mark.parametrize(
    ("name", "scenario", "features"),
    [(name, *reach) for name, reach in product(SHALLOW, REACHES.items())] + ONLY,
)
def test_a_scenario_reaches_its_features(name, scenario, features):
    trial, counts = Named(MINIATURES[name].topology, scenario=scenario).trial(), Counter()
    allocator = ListAllocator(trial.plan, trial.case.options)
    driver, count = Driver(trial.plan, allocator), FeatureCount(trial.plan, allocator, counts)
    for event in trial.case.events:
        count.see(driver.apply(event))
    assert [feature for feature in features if not counts[feature]] == []


@pytest.mark.parametrize("name", SHALLOW)
def test_a_whole_prefill_gets_scattered_and_recycled_blocks(name):
    trial = Named(MINIATURES[name].topology, scenario="whole-prefill").trial()
    driver = Driver(trial.plan, ListAllocator(trial.plan, trial.case.options))
    answers = [driver.apply(event) for event in trial.case.events]
    first, last = (answer.outcome["tables"] for answer in answers if answer.step)
    table = last[0][0]
    assert table != sorted(table)
    assert set(table) & {block for group in first[1:] for row in group for block in row}
