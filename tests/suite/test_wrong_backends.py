"""The suite fails on a wrong backend: once, at the right level, with a reproducer that replays."""

import re

import pytest


def only_finding(run, arguments):
    done = run(f"multikv check -n 0 {arguments}")
    assert done.returncode == 1
    (again,) = re.findall("again: (.*)", done.stdout)
    finding = done.stdout.split("\n\n")[0].splitlines()
    replayed = run(again)
    assert replayed.returncode == 1
    assert replayed.stdout.splitlines()[1] == finding[1]
    return finding


def test_counting_only_paged_groups(run):
    finding = only_finding(
        run, "--backend wrong_backends:CountsOnlyPagedGroups --case glm-miniature"
    )
    assert finding[:2] == ["glm-miniature · index · counts", "  num_groups: expected 3, got 2"]
    assert "2 is num_paged_groups" in finding[2]


def test_the_flat_index_as_the_slot(run):
    assert only_finding(run, "--backend wrong_backends:FlatIndexAsSlot --case glm-miniature") == [
        "glm-miniature · index · model.layers.3.self_attn.indexer.k_cache",
        "  slot: expected 1, got 4",
        "  4 is this cache's flat index; a paged slot counts only paged caches.",
        "  again: multikv golden check failures/glm-miniature-index.json"
        " --backend wrong_backends:FlatIndexAsSlot",
    ]


@pytest.mark.parametrize(
    ("backend", "miniature", "cache", "layer"),
    [
        ("DropsStateBetweenChunks", "glm-miniature", "linear_attn", "layer 0"),
        ("ReadsPastTheEnd", "deepseek-miniature", "attn", "layer 0"),
    ],
)
def test_a_wrong_store(run, backend, miniature, cache, layer):
    """Tagged reads see it first, and the logits alone would see it too."""
    arguments = f"--backend wrong_stores:{backend} --case {miniature}"
    assert re.match(f"{miniature} · store · .*{cache}", only_finding(run, arguments)[0])
    done = run(f"multikv check {arguments}/forward/chunked-prefill-*")
    assert done.returncode == 1
    assert done.stdout.startswith(f"{miniature} · forward · {layer} (model.layers.0.")


def test_another_valid_packing_passes_by_invariants_and_its_changes_are_shown(run):
    check = "multikv check --backend wrong_backends:OneGroupForEachCache --case glm-miniature/plan"
    assert run(check).returncode == 1
    done = run(f"{check} --judge invariants")
    assert done.returncode == 0
    assert "cache model.layers.0.linear_attn moved from group 1 to 0" in done.stdout


def test_a_run_that_checks_nothing_fails(run):
    done = run("multikv check --backend wrong_backends:SkipsEverything --case glm-miniature")
    assert done.returncode == 1
    assert "skipped: not today" in done.stdout
    assert "nothing was checked" in done.stdout
    assert run("multikv check --backend reference --case no-such-case").returncode == 1
