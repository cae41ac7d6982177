"""The floor of the CPU's benchmark, and what it says of a peer that is absent."""

import pytest
import torch
from benchmarks import floor, ggml, timing
from benchmarks.timing import Peer, Skipped, Target


@pytest.mark.parametrize(
    ("multiply_adds", "said", "ratio"),
    [(1000, "floor: 2 s (read)", 3), (5000, "floor: 5 s (arithmetic)", 1.2)],
)
def test_the_floor_is_the_slower_of_a_read_and_the_arithmetic(
    monkeypatch, multiply_adds, said, ratio
):
    pytest.importorskip("numba")
    monkeypatch.setattr("benchmarks.peak.multiply_add_seconds", lambda: 1e-3)
    monkeypatch.setattr(floor, "wall_time", lambda side: float(side()))
    monkeypatch.setattr(timing, "_SECONDS", 0)
    lowest = floor.Floor(torch.tensor([2]).view(torch.uint8), multiply_adds)
    first, second = lowest.race("work", lambda: 6, Target(1.4), Peer("peer", lambda: 4, None))
    assert (first.peer, first.ratio, first.missed) == (said, ratio, ratio > 1.4)
    assert (second.peer, second.ratio) == ("peer: 4 s", 1.5)


def test_an_absent_llama_cpp_is_skipped_with_the_reason(monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    monkeypatch.setattr(ggml, "absence", ggml.absence.__wrapped__)
    with pytest.raises(Skipped, match=r"only the lines beside llama\.cpp: LLAMA_CPP: is not set"):
        ggml.report_absence()
