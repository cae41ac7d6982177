import os

import pytest
from engine_runs import ROOT

SOURCES = ("contract", "reference", "optimized", "models", "conformance", "cli")


@pytest.fixture(autouse=True)
def _children_run_this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(ROOT / folder) for folder in SOURCES))
    monkeypatch.delenv("MULTIKV_TIMEOUT", raising=False)
