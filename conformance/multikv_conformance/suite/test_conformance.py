"""The suite's one test function. The plug-in gives it every check of every backend."""

from functools import partial

import pytest

from multikv_conformance.machine import MachineError
from multikv_conformance.reports import text
from multikv_conformance.runner.check import Check
from multikv_conformance.runner.watch import Watch
from multikv_conformance.suite.worker import Worker


def test_conformance(
    check: Check, worker: Worker, watch: Watch, request: pytest.FixtureRequest
) -> None:
    try:
        result = watch.result(check.blank, partial(worker.run, check))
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
