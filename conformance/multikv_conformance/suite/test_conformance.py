"""The suite's one test function. The plug-in gives it every check of every backend."""

from functools import partial
from pathlib import Path

import pytest

from multikv_conformance.machine import MachineError
from multikv_conformance.reports import text
from multikv_conformance.runner.check import Check
from multikv_conformance.runner.watch import Watch
from multikv_conformance.suite.worker import Worker


def test_conformance(
    check: Check, worker: Worker, watch: Watch, request: pytest.FixtureRequest
) -> None:
    def send(path: Path, lines: str) -> None:
        request.node.user_properties.append(("trace", (path.name, lines)))

    is_remote = "remote" in getattr(request.config, "workerinput", ())
    run = partial(worker.run, check, send) if is_remote else partial(worker.run, check)
    try:
        result = watch.result(check.blank, run)
    except MachineError as error:
        request.node.user_properties.append(("machine", str(error)))
        request.session.shouldstop = str(error)
        raise
    request.node.user_properties.append(("multikv", worker.encode(result)))
    if result.status == "failed":
        pytest.fail(text.failure(result), pytrace=False)
    if result.status == "known":
        pytest.xfail(result.reason)
    if result.status == "skipped":
        pytest.skip(result.reason)
