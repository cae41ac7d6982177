import gc
import json
import os
import sys
import tracemalloc
from contextlib import suppress
from itertools import pairwise
from statistics import median
from unittest import mock

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's threads only slow tensors this small
# Some commands set this, and numba refuses to compile if it changes after its threads have started.
os.environ.setdefault("NUMBA_NUM_THREADS", "1")

with suppress(ModuleNotFoundError):  # the kernels' tests run without it
    import hypothesis

    hypothesis.settings.register_profile(
        "repeatable",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    hypothesis.settings.load_profile("repeatable")


def pytest_configure():
    """Before any test module is collected, for transformers imports triton."""
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def _as_if_alone(tmp_path_factory):
    """Seeds torch, and undoes what a command in this process did to load a plug-in."""
    import torch

    torch.default_generator.manual_seed(0)
    path, modules = sys.path.copy(), set(sys.modules)
    with mock.patch.dict(os.environ):
        yield
    sys.path[:] = path
    temporary = str(tmp_path_factory.getbasetemp())
    for name in sys.modules.keys() - modules:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(temporary):
            del sys.modules[name]


@pytest.fixture
def growth_per_round():
    """The bytes that `run(number)` keeps, in the median of several stretches of rounds.

    A leak shows in every stretch. A table that the whole process shares grows in one or two.
    """

    def measure(run, stretch=100):
        held = []
        gc.freeze()  # or each collection would walk all that earlier tests have loaded
        tracemalloc.start()
        try:
            for first in range(0, 10 * stretch, stretch):
                for number in range(first, first + stretch):
                    run(number)
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
            gc.unfreeze()
        return median(after - before for before, after in pairwise(held)) / stretch

    return measure


@pytest.fixture
def lines_run():
    """How many lines of this project an action runs: its work, whatever the machine's load."""

    def measure(action):
        count, before = 0, sys.gettrace()

        def counting(*_):
            nonlocal count
            count += 1
            return counting

        sys.settrace(lambda frame, *_: counting if "multikv_" in frame.f_code.co_filename else None)
        try:
            action()
        finally:
            sys.settrace(before)
        return count

    return measure


@pytest.fixture
def multikv(tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder. It must never end in a traceback."""
    from click.testing import CliRunner

    from multikv_cli.main import main

    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, map(str, arguments), catch_exceptions=False)


@pytest.fixture
def save(tmp_path):
    def save(name, value):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(value))
        return path

    return save


@pytest.fixture
def small():
    """A topology as JSON: pages of 256, 512 and 64 bytes, the last a state."""
    return {
        "multikv": 1,
        "name": "small",
        "caches": [
            {
                "name": "a",
                "layer": 0,
                "kind": "latent",
                "dim": 32,
                "dtype": "bfloat16",
                "block_tokens": 4,
            },
            {
                "name": "b",
                "layer": 1,
                "kind": "kv",
                "heads": 2,
                "key_dim": 16,
                "dtype": "bfloat16",
                "block_tokens": 4,
            },
            {
                "name": "s",
                "layer": 2,
                "kind": "state",
                "block_tokens": 4,
                "tensors": [{"shape": [4, 4], "dtype": "float32"}],
            },
        ],
        "groups": [["a", "b"], ["s"]],
    }
