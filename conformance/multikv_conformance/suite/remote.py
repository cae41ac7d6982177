"""Workers in another environment, which share no file and no variable with this process."""

import os
import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import pytest

from multikv_conformance.backends.protocol.connection import TIMEOUT_VARIABLE
from multikv_conformance.files import write_atomically
from multikv_conformance.runner.check import Check
from multikv_conformance.verdict.results import versions
from multikv_contract import BadInput

_SENT = ("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "OMP_NUM_THREADS", "NUMBA_NUM_THREADS", TIMEOUT_VARIABLE)
_GREETING = """
import os
for name in [name for name in os.environ if name.startswith("PYTEST_")]:
    del os.environ[name]
os.environ.update(channel.receive())
try:
    import xdist
    from multikv_conformance.verdict.results import versions
    channel.send(versions())
except ImportError as error:
    channel.send(str(error))
"""


class Remotes:
    """A pytest plug-in. `error` has ended the run; `facts` are the versions that differ there."""

    def __init__(self, checks: list[Check], traces: str | None) -> None:
        self._names = [f"[{check.order}-{check.case}]" for check in checks]
        self._traces, self._trouble = traces, ""
        self._unreached: list[Any] = []
        self.error: BadInput | None = None
        self.facts: dict[str, str] = {}

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, config: pytest.Config, specs: Sequence[Any]) -> None:
        self._unreached = list(specs)
        session: Any = config.pluginmanager.getplugin("dsession")
        session.nodemanager.roots = []  # or xdist would leave a copy of pytest in a worker's folder

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None]:
        try:
            yield
        except Exception as error:
            if self.error or not self._unreached:
                raise
            last_line = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
            self._refuse(self._unreached[0], f"cannot be reached: {last_line}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if not (spec := node.gateway.spec).popen:
            channel = node.gateway.remote_exec(_GREETING)
            channel.send({name: os.environ[name] for name in _SENT if name in os.environ})
            theirs = channel.receive()
            channel.waitclose()
            self._compare(spec, theirs)
            node.workerinput["remote"] = True
        del self._unreached[0]

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: Sequence[str]) -> None:
        same = len(ids) == len(self._names) and all(map(str.__contains__, ids, self._names))
        if same or (spec := node.gateway.spec).popen:
            return
        if self._trouble and not ids:
            self._refuse(spec, f"cannot list the checks: {self._trouble}")
        cause = f"has {len(ids)} checks, which are not the {len(self._names)} here"
        self._refuse(spec, f"{cause}; it needs the same backend and packages")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        errors = re.findall(r"^E +(?:multikv[\w.]+: )?(.*)", report.longreprtext, re.MULTILINE)
        self._trouble = errors[-1] if errors else self._trouble

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        trace: Any = dict(report.user_properties).get("trace")
        if trace and self._traces and report.when == "call":
            name, lines = trace
            try:
                write_atomically(Path(self._traces, Path(name).name), lines)
            except BadInput as error:
                self._stop(error)

    def _compare(self, spec: Any, theirs: str | dict[str, str]) -> None:
        if isinstance(theirs, str):
            self._refuse(spec, f"cannot run the suite: {theirs}")
        ours = versions()
        if (found := theirs.get("multikv")) != (wanted := ours.get("multikv")) and found and wanted:
            self._refuse(spec, f"has multikv {found}, and this is {wanted}")
        for package, version in sorted(theirs.items() - ours.items()):
            self.facts[f"{package} on {_address(spec)}"] = version

    def _refuse(self, spec: Any, cause: str) -> NoReturn:
        self._stop(BadInput(f"{_address(spec)} {cause}", "--remote"))

    def _stop(self, error: BadInput) -> NoReturn:
        self.error = error
        raise error


def _address(spec: Any) -> str:
    """As it was typed, less its settings, the first of which xdist has added."""
    return str(spec).removeprefix("execmodel=main_thread_only//").partition("//")[0]
