"""The pytest plug-in that turns the catalogue into tests."""

import gc
import json
import zlib
from functools import partial
from pathlib import Path

import pytest

from multikv_conformance.checkout.tracing import Tracer
from multikv_conformance.runner.watch import Watch
from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.worker import Worker
from multikv_contract.formats import from_json

# With torch loaded a full collection is slow, and by default the checks would cause hundreds.
_YOUNG_OBJECTS = 100_000
_WORKER = pytest.StashKey[Worker]()
_TRACER = pytest.StashKey[Tracer]()
WATCH = pytest.StashKey[Watch]()


def is_engine(settings: Settings) -> bool:
    return any(option == "--exec" for option, _ in settings.backends)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--multikv", help="the settings of the run, as JSON")
    parser.addoption("--multikv-shared", help="a folder that is this run's alone")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    config = metafunc.config
    settings = from_json(Settings, json.loads(config.getoption("multikv")))
    shared = Path(config.getoption("multikv_shared"))
    if WATCH not in config.stash:  # an xdist worker, perhaps on another machine
        gc.set_threshold(_YOUNG_OBJECTS)
        folder = shared if shared.is_dir() else None
        timed = not is_engine(settings)
        config.stash[WATCH] = Watch(folder, mortal=True, timed=timed, before_debugger=None)
    watch = config.stash[WATCH]
    if settings.reach and Path(settings.reach).is_dir():
        tracer = config.stash[_TRACER] = Tracer(Path(settings.reach))
        config.add_cleanup(tracer.close)
    worker = config.stash[_WORKER] = watch.call(partial(Worker, settings, shared))
    config.add_cleanup(partial(watch.call, worker.close))
    parameters = []
    for check in watch.call(worker.checks):
        # One worker takes all the backends of a check, which share the reference's run of it.
        together = pytest.mark.xdist_group(str(zlib.crc32(check.case.encode())))
        name = f"{check.order}-{check.case}"
        parameters.append(pytest.param(check, id=name, marks=together))
    metafunc.parametrize("check", parameters)
    _save_lines(config)


def pytest_runtest_teardown(item: pytest.Item) -> None:
    _save_lines(item.config)


def _save_lines(config: pytest.Config) -> None:
    if _TRACER in config.stash:
        config.stash[_TRACER].save()


@pytest.fixture
def worker(request: pytest.FixtureRequest) -> Worker:
    return request.config.stash[_WORKER]


@pytest.fixture
def watch(request: pytest.FixtureRequest) -> Watch:
    return request.config.stash[WATCH]
