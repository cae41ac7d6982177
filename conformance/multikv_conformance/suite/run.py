"""Running the suite through pytest, and gathering its results."""

import json
import os
import re
import shlex
import signal
import sys
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pytest

from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_conformance.interrupts import Supervision, end_at_exit, held_interrupts
from multikv_conformance.machine import MachineError, blame_machine, require_packages
from multikv_conformance.runner.check import Check
from multikv_conformance.runner.death import Death, death_of
from multikv_conformance.runner.journal import Journal
from multikv_conformance.runner.watch import key_of
from multikv_conformance.suite.plugin import WATCH, is_engine
from multikv_conformance.suite.reach import Reach
from multikv_conformance.suite.remote import Remotes
from multikv_conformance.suite.reproducers import with_reproducers
from multikv_conformance.suite.scratch import scratch_folder
from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.worker import Worker, is_workload
from multikv_conformance.verdict.finding import Finding
from multikv_conformance.verdict.results import Result, Run, Scope, versions, without_cascades
from multikv_contract.formats import from_json, to_json
from multikv_models.checkpoints import CHECKPOINTS

Progress = Callable[[Result, int, int], None]
# Without -P, a worker would take a user's queue.py for Python's.
_LOCAL = f"popen//python={shlex.quote(sys.executable)} -P"


class _Gatherer:
    """A pytest plug-in in the main process. `trouble` is what went wrong outside any backend."""

    def __init__(self, checks: list[Check], journal: Journal, progress: Progress) -> None:
        self._checks, self._journal, self._progress = checks, journal, progress
        self.trouble = self.machine = ""

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[WATCH] = self._journal.watch

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self._key(item.nodeid) not in self._journal.results]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        properties = dict(report.user_properties)
        if report.when == "call" and "multikv" in properties:
            result = from_json(Result, json.loads(str(properties["multikv"])))
            self._journal.keep(result)
            self._progress(result, len(self._journal.results), len(self._checks))
        elif report.failed:
            self.trouble = report.longreprtext
            self.machine = self.machine or str(properties.get("machine", ""))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.trouble = report.longreprtext

    def pytest_internalerror(self, excrepr: object) -> bool:
        self.trouble = self.trouble or str(excrepr)
        return True

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any) -> None:
        if not report.node.gateway.spec.popen:  # its trail is on another machine
            self._journal.deaths.append(Death(self._key(crashitem), "ended its remote worker"))

    def _key(self, test: str) -> str:
        return key_of(self._checks[int(re.findall(r"\[(\d+)-", test)[0])].blank)


class _Workers:
    """A pytest plug-in. Ctrl-C reaches only the main process, which then ends its workers."""

    def __init__(self) -> None:
        self._ids: dict[object, int] = {}
        self.lost: list[tuple[int, int]] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None]:
        with held_interrupts():
            yield

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if node.gateway.spec.popen:
            worker = node.gateway.remote_exec("import os; channel.send(os.getpid())").receive()
            node.config.add_cleanup(end_at_exit([worker]))
            self._ids[node] = worker

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if not hasattr(node, "workeroutput") and (worker := self._ids.pop(node, None)):
            os.kill(worker, signal.SIGKILL)  # it may only have closed its pipe
            self.lost.append((worker, os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])))


def run_suite(
    settings: Settings,
    *,
    workers: int | None = None,
    failures: Path = Path("failures"),
    remote: Sequence[str] = (),
    progress: Progress = lambda result, done, total: None,
    before_debugger: Callable[[], None] = lambda: None,
    supervision: Supervision | None = None,
) -> Run:
    """Runs the checks on `workers` processes; 0 is this one. Reproducers go under `failures`."""
    require_packages("xdist")  # pytest imports it, and has its own way to fail
    started = time.perf_counter()
    journal = Journal(supervision, timed=not is_engine(settings), before_debugger=before_debugger)
    facts = versions()
    try:
        with closing(journal), _lasting_folder(supervision) as folder:
            results, scopes = _results(
                settings, workers, remote, progress, journal, Path(folder), facts
            )
    except ProtocolError as error:
        results, scopes = [_broken_engine(settings, error)], []
    results = _shown(
        results, journal, partial(with_reproducers, settings=settings, folder=failures)
    )
    facts |= {"seed": str(settings.seed), "judge": settings.judge}
    return Run(results, facts, [], time.perf_counter() - started + journal.seconds, scopes)


def _lasting_folder(supervision: Supervision | None) -> AbstractContextManager[Path | str]:
    """A supervisor's folder outlives a crash."""
    return nullcontext(supervision.folder) if supervision else TemporaryDirectory()


def _results(
    settings: Settings,
    workers: int | None,
    remote: Sequence[str],
    progress: Progress,
    journal: Journal,
    folder: Path,
    facts: dict[str, str],
) -> tuple[list[Result], list[Scope]]:
    with journal.loaded(partial(Worker, settings)) as lister:
        checks, scopes = journal.load(lambda: (lister.checks(), lister.scopes()))
        sources = journal.load(lister.sources)
    reach = Reach(sources, settings, folder / "reach")
    if workers is None:
        workers = 0 if remote else _useful_workers(checks)
    places = [_LOCAL if place == "popen" else place for place in (*remote, *["popen"] * workers)]
    if checks and not journal.deaths:
        facts |= _run_checks(reach.settings, places, checks, journal, progress)
    distant = [place for place in places if "popen" not in place.split("//")]
    if not checks or distant == places:
        reach.trace_loading()
    unmeasured = ["on remote workers"] * bool(distant) + ["in the check that crashed"] * bool(
        journal.deaths
    )
    scopes = [reach.added_to(scope, unmeasured) for scope in scopes]
    return [journal.recall(check.blank) for check in checks], scopes


def _shown(
    results: list[Result], journal: Journal, explain: Callable[[list[Result]], Iterable[Result]]
) -> list[Result]:
    """The first failures, and the death that ended the run, each with a way to run it again."""
    fatal = [result for result in results if key_of(result) in {d.key for d in journal.deaths}]
    shown = []
    for before, after in zip(results, explain(without_cascades(results)), strict=True):
        if before in fatal[:1]:
            [after] = explain([before])
        elif after.again and before.reproducer and not after.reproducer:  # it was not saved
            [after] = explain([replace(after, again="")])
        shown.append(after)
    return shown


def _run_checks(
    settings: Settings, places: list[str], checks: list[Check], journal: Journal, progress: Progress
) -> dict[str, str]:
    """Returns the versions in which remote workers differ.

    A worker has no terminal. If one comes to a breakpoint, this process runs the rest.
    """
    gatherer, workers = _Gatherer(checks, journal, progress), _Workers()
    remotes = Remotes(checks, settings.traces)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS") if places else (), "1")
    with scratch_folder(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **threads) as scratch:
        status = pytest.main(
            _arguments(settings, places, scratch), plugins=[gatherer, workers, remotes]
        )
        deaths = [death_of(scratch, *lost) for lost in workers.lost]
    journal.deaths += filter(None, deaths)
    if remotes.error:
        raise remotes.error
    if gatherer.machine:
        raise MachineError(gatherer.machine)
    if journal.deaths:
        return remotes.facts
    if deaths:
        _run_checks(settings, [], checks, journal, progress)
    elif status == pytest.ExitCode.INTERRUPTED and not gatherer.trouble:
        raise KeyboardInterrupt
    elif len(journal.results) < len(checks):
        lines = gatherer.trouble.splitlines() or [f"pytest ended with status {status}"]
        words = " ".join([line[1:].strip() for line in lines if line[:2] == "E "] or lines[-1:])
        blame_machine(words)
        raise MachineError(f"the checks could not be run: {words:.500}")
    return remotes.facts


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
    heavy += 2 * sum(check.row in CHECKPOINTS for check in checks)
    workers = min(cores or 1, heavy // 20, 4)
    return workers if workers > 1 else 0


def _arguments(settings: Settings, places: list[str], scratch: Path) -> list[str]:
    arguments = ["--pyargs", f"{__package__}.test_conformance", "--assert=plain", "--capture=no"]
    # A remote worker has none of our paths, and xdist refuses an argument that is one by itself.
    arguments += [f"-c{os.devnull}", "--noconftest"]
    arguments += ["-p", f"{__package__}.plugin", "-p", "xdist.plugin"]
    # A `Watch` does the work of the first three. The last would slow each worker's exit.
    for plugin in (
        *("debugging", "faulthandler", "logging"),
        *("terminal", "cacheprovider", "unraisableexception"),
    ):
        arguments += ["-p", f"no:{plugin}"]
    arguments.append(f"--multikv={json.dumps(to_json(settings))}")
    if places:
        arguments += ["--dist=loadgroup", "--no-loadscope-reorder", *(f"--tx={p}" for p in places)]
        arguments.append("--max-worker-restart=0")  # a backend that killed one would kill the next
    return [*arguments, f"--basetemp={scratch}/pytest", f"--multikv-shared={scratch}"]
