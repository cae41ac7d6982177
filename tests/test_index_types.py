"""A flat index is not a slot: for mypy, and at run time."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from multikv_conformance.runner.named import Named
from multikv_contract import Chunk, FlatIndex, Group, PagedSlot, Reading, WrongIndexType
from multikv_models.miniatures import MINIATURES
from multikv_optimized import OptimizedBackend
from multikv_reference import ReferenceBackend

INDEXER = "model.layers.3.self_attn.indexer.k_cache"
backends = pytest.mark.parametrize("backend", [ReferenceBackend(), OptimizedBackend()])


def planned(backend, miniature="glm-miniature"):
    case = Named(MINIATURES[miniature].topology).trial().case
    options = replace(case.options, memory_bytes=2**24)
    return case.topology, options, backend.plan(case.topology, options)


@backends
@pytest.mark.parametrize(
    ("miniature", "counts"),
    [
        ("glm-miniature", (5, 3, 2, 2, 3)),
        ("glm-deep", (56, 3, 2, 22, 34)),
        ("qwen-deep", (60, 3, 2, 24, 36)),
        ("deepseek-deep", (167, 7, 7, 167, 0)),
        ("glm-ring", (6, 4, 3, 3, 3)),
    ],
)
def test_the_counts(backend, miniature, counts):
    topology, _, plan = planned(backend, miniature)
    i = backend.index(topology, plan)
    assert (i.size, i.num_groups, i.num_paged_groups, i.num_paged, i.num_recurrent) == counts


@backends
def test_a_group_with_no_member_is_published_but_not_counted(backend):
    topology, _, plan = planned(backend)
    empty = Group(caches=(), keep="all", block_tokens=4, blocks_per_request=0)
    index = backend.index(topology, replace(plan, groups=(empty, *plan.groups)))
    assert (index.num_published_groups, index.num_groups) == (4, 3)
    assert index.entries[0].group.value == 1


@backends
def test_the_store_refuses_a_flat_index_even_one_that_equals_the_slot(backend):
    topology, options, plan = planned(backend)
    index = backend.index(topology, plan)
    assert (index.find(INDEXER), index.resolve(INDEXER).slot) == (FlatIndex(4), PagedSlot(1))
    memory = torch.zeros(options.memory_bytes, dtype=torch.uint8, device=backend.device)
    store, allocator = (
        backend.store(topology, plan, index, memory),
        backend.allocator(plan, options),
    )
    allocator.admit("a", [1])
    store.begin(allocator.step([Chunk("a", (1,))]))
    rows = torch.ones(1, 32, device=backend.device)
    for wrong in (FlatIndex(0), 0, index.entries[1].slot, index.entries[0].group):
        with pytest.raises(WrongIndexType):
            store.write(wrong, rows)
        with pytest.raises(WrongIndexType):
            store.attend(rows[None], [Reading(wrong)], 1.0)
    with pytest.raises(WrongIndexType):
        store.taps(PagedSlot(0), 0, rows)
    assert not memory.any()


def test_an_index_type_is_not_an_int():
    with pytest.raises(TypeError):
        ["latent"][FlatIndex(0)]
    with pytest.raises(WrongIndexType):
        PagedSlot(FlatIndex(0))
    assert PagedSlot(0) != FlatIndex(0)


def test_mypy_refuses_a_flat_index_as_a_slot(tmp_path, monkeypatch):
    program = """\
from typing import Any
from multikv_contract import Container, Index, PagedSlot, Store
def use(index: Index, store: Store, paged: Container[PagedSlot, str], rows: Any) -> None:
    store.write(index.resolve("a").paged, rows)
    store.write(index.find("a"), rows)  # wrong
    store.write(index.resolve("a").recurrent, rows)  # wrong
    paged[index.find("a")]  # wrong
    index.block_table_for_group(index.find("a"))  # wrong
"""
    config = "[mypy]\n[mypy-torch.*,numpy.*,pydantic.*,pydantic_core.*]\nfollow_imports = skip\n"
    (tmp_path / "mypy.ini").write_text(config + "follow_imports_for_stubs = True\n")
    monkeypatch.setenv("MYPYPATH", str(Path(__file__).parents[1] / "contract"))
    monkeypatch.chdir(tmp_path)
    # In this process, mypy would change the recursion limit and the collector for later tests.
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "-c", program]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    refused = [
        int(line) for line in re.findall(r"<string>:(\d+): error: .*(?:FlatIndex|Rec)", output)
    ]
    assert refused == [n for n, line in enumerate(program.splitlines(), 1) if "wrong" in line]
    assert output.count("error:") == len(refused)
