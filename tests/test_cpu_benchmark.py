"""The CPU's benchmark: its floor, its page, and what it says of a peer that is absent."""

import pytest
import torch
from benchmarks import figures, floor, ggml, timing
from benchmarks.shares import Profile
from benchmarks.timing import Line, Peer, Skipped, Target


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


def test_the_page_gives_each_kind_s_range_and_each_miss():
    lines = [
        Line("Decode, a, bfloat16", "3 s", "floor: 2 s (read)", [1.5], Target(1.4)),
        Line("Decode, a, bfloat16", "3 s", "SDPA: 6 s", [0.5], None),
        Line("Decode, b, bfloat16", "6 s", "floor: 5 s (arithmetic)", [1.2], Target(1.4)),
        Line("Plan, a", "1 s", "vLLM: 8 s", [1 / 8], Target(7, faster=True)),
        Line("Plan, b", "1 s", "vLLM: 20 s", [1 / 20], Target(7, faster=True)),
    ]
    page = figures.markdown("cpu", [*lines, Profile(lines[0].work, [0.1, 0.2, 0.3, 0.4])], [])
    rows = [row for row in page.splitlines() if row.startswith(("| Decode", "| Plan"))]
    assert rows == [
        "| Decode, bfloat16 | floor | 1.20 to 1.50 | ≤ 1.4 | 1 of 2 |",
        "| Decode, a, bfloat16 | SDPA | 0.50 |  |  |",
        "| Plan | vLLM | 8.0× to 20.0× | ≥ 7× faster | 2 of 2 |",
        "| Decode, a, bfloat16 | 3 s | floor: 2 s (read) | 1.50 | 10%, 20%, 30%, 40% |",
    ]
