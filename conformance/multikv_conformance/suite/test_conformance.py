"""The suite's one test function. The plug-in gives it every check of every backend."""

import pytest

from multikv_conformance.reports import text
from multikv_conformance.runner.check import Check
from multikv_conformance.suite.worker import Worker


def test_conformance(check: Check, worker: Worker, request: pytest.FixtureRequest) -> None:
    result = worker.run(check)
    request.node.user_properties.append(("multikv", worker.encode(result)))
    if result.status == "failed":
        pytest.fail(text.failure(result), pytrace=False)
    if result.status == "known":
        pytest.xfail(result.reason)
    if result.status == "skipped":
        pytest.skip(result.reason)
