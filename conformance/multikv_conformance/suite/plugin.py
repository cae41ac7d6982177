"""The pytest plug-in that turns the catalogue into tests."""

import json
import zlib
from pathlib import Path

import pytest

from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.worker import Worker
from multikv_contract.formats import from_json

_WORKER = pytest.StashKey[Worker]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--multikv", help="the settings of the run, as JSON")
    parser.addoption("--multikv-shared", help="a folder that is this run's alone")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    config = metafunc.config
    settings = from_json(Settings, json.loads(config.getoption("multikv")))
    worker = Worker(settings, Path(config.getoption("multikv_shared")))
    config.stash[_WORKER] = worker
    config.add_cleanup(worker.close)
    parameters = []
    for check in worker.checks():
        # One worker takes all the backends of a check, which share the reference's run of it.
        together = pytest.mark.xdist_group(str(zlib.crc32(check.case.encode())))
        name = f"{check.order}-{check.case}"
        parameters.append(pytest.param(check, id=name, marks=together))
    metafunc.parametrize("check", parameters)


@pytest.fixture
def worker(request: pytest.FixtureRequest) -> Worker:
    return request.config.stash[_WORKER]
