import pytest

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.runner import device as guard
from multikv_conformance.suite.selection import Selection
from multikv_conformance.suite.settings import Settings


@pytest.fixture
def gpu(monkeypatch):
    from gpu.standin.device import Device

    monkeypatch.setattr(guard, "_broken", {})
    with Device().plugged_in() as device:
        yield device


@pytest.fixture
def results():
    def results(backend, *cases):
        candidate = Candidate(Completed(backend, "mine"), ("--backend", "mine"))
        checks = Selection([candidate], Settings((), cases=cases)).checks
        return [check.result("exact") for check in checks]

    return results
