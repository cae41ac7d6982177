"""vLLM's layer partition, and faults put into its planner for several workers."""

from itertools import accumulate, pairwise

import pytest

from multikv_conformance.suite.ranks import rank_checks
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.finding import Mismatch
from multikv_reference.ranks import even_layers


def test_layers_are_partitioned_as_vllm_does(real_vllm, monkeypatch):
    from vllm.distributed.utils import get_pp_indices

    monkeypatch.delenv("VLLM_PP_LAYER_PARTITION", raising=False)
    for layers in range(1, 100):
        for stages in range(1, 17):
            ours = list(pairwise(accumulate(even_layers(layers, stages), initial=0)))
            assert ours == [get_pp_indices(layers, rank, stages) for rank in range(stages)]


def without_empty_groups(project):
    return lambda *given: [group for group in project(*given) if group.layer_names]


def with_the_most_blocks(least):
    return lambda *given, **named: (least if given[1:] or named else max)(*given, **named)


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("_project_kv_cache_groups_to_worker", without_empty_groups, "groups: expected"),
        ("min", with_the_most_blocks, "num_blocks: expected"),
    ],
)
def test_a_fault_in_its_planner_fails(real_vllm, vllm_candidate, monkeypatch, name, spoil, words):
    planning = real_vllm.get_kv_cache_configs.__globals__
    monkeypatch.setitem(planning, name, spoil(planning.get(name, min)))
    with pytest.raises(Mismatch, match=words):
        [check.run() for check in rank_checks(vllm_candidate, Settings(()), "plan")]
