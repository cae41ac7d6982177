import json
import os

import pytest
from engine_runs import ROOT

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.backends.protocol import connection
from multikv_conformance.backends.protocol.server import Server

SOURCES = ("contract", "reference", "optimized", "models", "conformance", "cli")


@pytest.fixture(autouse=True)
def _children_run_this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(ROOT / folder) for folder in SOURCES))
    monkeypatch.delenv("MULTIKV_TIMEOUT", raising=False)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Makes a candidate of a served backend. `tamper` sees each request and its answer."""

    def serve(backend, tamper=lambda request, answer: None, **hello):
        server = Server(Candidate(Completed(backend, "served"), ("--backend", "served")))

        class Loopback:
            folder, running, log, stop = tmp_path, True, tuple, tuple

            def exchange(self, line, seconds):
                request, answer = json.loads(line), json.loads(server.answer(line))
                if request["op"] == "hello":
                    answer["result"] |= hello
                tamper(request, answer)
                return json.dumps(answer).encode()

        monkeypatch.setattr(connection, "EngineProcess", lambda command: Loopback())
        return load_candidate(("--exec", "served"))

    return serve
