"""A few inputs for each of the fuzzer's readers: none crashes, and they reach several outcomes."""

from pathlib import Path
from random import Random

import pytest


@pytest.mark.parametrize(
    "name", ["topology", "config", "case", "workload", "trace", "requests", "replies"]
)
def test_a_reader(tmp_path, monkeypatch, name):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from fuzz.readers import READERS

    assert len({READERS[name](Random(number), tmp_path) for number in range(12)}) > 1
