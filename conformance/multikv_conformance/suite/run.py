"""Running the suite through pytest, and gathering its results."""

import json
import os
import shlex
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_conformance.interrupts import end_at_exit, held_interrupts
from multikv_conformance.runner.check import Check
from multikv_conformance.suite.reproducers import with_reproducers
from multikv_conformance.suite.scratch import scratch_folder
from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.worker import Worker, is_workload
from multikv_conformance.verdict.finding import Finding
from multikv_conformance.verdict.results import Result, Run, Scope, versions, without_cascades
from multikv_contract.formats import from_json, to_json

Progress = Callable[[int, int], None]


class _Gatherer:
    """A pytest plug-in in the main process. A check with no result of its own has failed."""

    def __init__(self, checks: list[Check], progress: Progress) -> None:
        self._checks, self._progress = checks, progress
        self._results: dict[int, Result] = {}
        self._trouble = "its process ended first"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        encoded = dict(report.user_properties).get("multikv")
        if report.when == "call" and encoded is not None:
            result = from_json(Result, json.loads(str(encoded)))
            self._results[result.order] = result
            self._progress(len(self._results), len(self._checks))
        elif report.failed:
            self._trouble = report.longreprtext

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._trouble = report.longreprtext

    def pytest_internalerror(self, excrepr: object) -> bool:
        self._trouble = str(excrepr)
        return True

    def results(self) -> list[Result]:
        return [self._results.get(check.order) or self._missing(check) for check in self._checks]

    def _missing(self, check: Check) -> Result:
        lines = tuple(self._trouble.splitlines()[-8:])
        finding = Finding(check.level, "error", "the check did not finish", check.case, lines)
        return replace(check.blank, status="failed", finding=finding)


class _Starter:
    """A pytest plug-in. Ctrl-C reaches only the main process, which then ends its workers."""

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None]:
        with held_interrupts():
            yield

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if node.gateway.spec.popen:
            worker = node.gateway.remote_exec("import os; channel.send(os.getpid())").receive()
            node.config.add_cleanup(end_at_exit([worker]))


def run_suite(
    settings: Settings,
    *,
    workers: int | None = None,
    failures: Path = Path("failures"),
    remote: Sequence[str] = (),
    progress: Progress = lambda done, total: None,
) -> Run:
    """Runs the checks on `workers` processes; 0 is this one. Reproducers go under `failures`."""
    started = time.perf_counter()
    try:
        results, scopes = _results(settings, workers, remote, progress)
    except ProtocolError as error:
        results, scopes = [_broken_engine(settings, error)], []
    results = list(with_reproducers(results, settings, failures))
    facts = versions() | {"seed": str(settings.seed), "judge": settings.judge}
    return Run(results, facts, [], time.perf_counter() - started, scopes)


def _results(
    settings: Settings, workers: int | None, remote: Sequence[str], progress: Progress
) -> tuple[list[Result], list[Scope]]:
    with closing(Worker(settings)) as lister:
        checks, scopes = lister.checks(), lister.scopes()
    gatherer = _Gatherer(checks, progress)
    if workers is None:
        workers = 0 if remote else _useful_workers(checks)
    if checks:
        _run_pytest(settings, workers, remote, gatherer)
    return without_cascades(gatherer.results()), scopes


def _broken_engine(settings: Settings, error: ProtocolError) -> Result:
    """A failure in hello or at exit belongs to no check, and stands in place of them all."""
    arguments = settings.backends[0]
    finding = Finding("plan", error.subject, error.difference, error.rule, error.log)
    blank = Result(arguments[1], arguments, "protocol", "plan", "hello-and-exit")
    again = shlex.join(["multikv", "check", *arguments])
    return replace(blank, status="failed", finding=finding, again=again)


def _useful_workers(checks: list[Check]) -> int:
    """A worker costs seconds and half a gibibyte, so it must have enough heavy checks to run."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    heavy = sum(check.level in ("store", "forward") for check in checks)
    heavy += 2 * sum(is_workload(c) and c.candidate.backend.schedules for c in checks)
    workers = min(cores or 1, heavy // 20, 4)
    return workers if workers > 1 else 0


def _run_pytest(
    settings: Settings, workers: int, remote: Sequence[str], gatherer: _Gatherer
) -> None:
    folder = Path(__file__).parent
    arguments = ["--pyargs", f"{__package__}.test_conformance", "--assert=plain", "--capture=sys"]
    arguments += ["-c", os.devnull, f"--rootdir={folder}", "--noconftest"]
    for plugin in (f"{__package__}.plugin", "xdist.plugin", "no:terminal", "no:cacheprovider"):
        arguments += ["-p", plugin]
    arguments += ["-p", "no:unraisableexception"]  # its collections slow each worker's exit
    arguments.append(f"--multikv={json.dumps(to_json(settings))}")
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    if workers or remote:
        places = [*remote, *["popen"] * workers]
        arguments += ["--dist=loadgroup", "--no-loadscope-reorder", *(f"--tx={p}" for p in places)]
        arguments.append("--max-worker-restart=0")  # a backend that killed one would kill the next
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")
    with scratch_folder(**environment) as scratch:
        arguments += [f"--basetemp={scratch}/pytest", f"--multikv-shared={scratch}"]
        status = pytest.main(arguments, plugins=[gatherer, _Starter()])
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
