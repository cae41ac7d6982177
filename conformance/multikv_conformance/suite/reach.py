"""How far a run reaches into the changes of its backends' checkouts.

As a program it loads the backends under a tracer, for the lines that run only then.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from multikv_conformance.backends.protocol.connection import chosen_seconds
from multikv_conformance.checkout import account
from multikv_conformance.checkout.changes import Change, changes
from multikv_conformance.checkout.git import GitError, checkout_of
from multikv_conformance.checkout.release import is_release
from multikv_conformance.checkout.tracing import Tracer, ask_for, imported, seen_in
from multikv_conformance.runner.watch import SECONDS
from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.worker import Worker
from multikv_conformance.verdict.results import Scope
from multikv_contract import BadInput
from multikv_contract.formats import from_json, to_json


class Reach:
    """`sources` are by backend. Run the checks with `settings`, which name `folder` if need be."""

    def __init__(self, sources: Mapping[str, Path], settings: Settings, folder: Path) -> None:
        self._folder = folder
        self._known: dict[str, tuple[str, list[Change]]] = {}
        self._unknown: dict[str, str] = {}
        for backend, source in sources.items():
            self._read(backend, source, settings.base)
        if settings.base is not None and not self._known:
            causes = [*self._unknown.values(), *(f"{s} is a release" for s in sources.values())]
            cause = causes[0] if causes else "the backend declares no source"
            raise BadInput(f"needs a git checkout of the engine, but {cause}", "--base")
        self._traced = [c for _, each in self._known.values() for c in each if c.witnesses]
        self._early = imported({c.path for c in self._traced}) if self._traced else set()
        self.settings = replace(settings, reach=str(folder)) if self._traced else settings
        ask_for(self._traced, folder)

    def trace_loading(self) -> None:
        """This process had to load the backends to find their sources, so another does it anew."""
        seen = seen_in(self._folder)
        if any(c.path in self._early and c.missed(seen[c.path]) for c in self._traced):
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(
                    [sys.executable, "-P", "-m", __name__],
                    input=json.dumps(to_json(self.settings)).encode(),
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    timeout=chosen_seconds() or SECONDS,
                )

    def added_to(self, scope: Scope, unmeasured: Sequence[str]) -> Scope:
        """`unmeasured` are the places where more may have run."""
        if cause := self._unknown.get(scope.backend):
            return replace(scope, gaps=(f"its changes are unknown: {cause}", *scope.gaps))
        if scope.backend not in self._known:
            return scope
        (base, changed), seen = self._known[scope.backend], seen_in(self._folder)
        gaps = account.gaps(changed, seen)
        if unmeasured and any(change.missed(seen[change.path]) for change in changed):
            gaps.append(f"what ran {' or '.join(unmeasured)} was not measured")
        remarks = *scope.remarks, *account.remarks(base, changed, seen)
        return replace(scope, gaps=(*gaps, *scope.gaps), remarks=remarks)

    def _read(self, backend: str, source: Path, base: str | None) -> None:
        try:
            if not source.is_dir():
                self._unknown[backend] = f"its source {source} is no folder"
            elif checkout := checkout_of(source, base):
                found = [c for c in changes(checkout, source) if c.witnesses or c.obstacle]
                self._known[backend] = checkout.label, found
            elif not is_release(source):
                self._unknown[backend] = (
                    f"{source} is neither tracked by git nor a release as installed"
                )
        except GitError as error:
            if not is_release(source):
                self._unknown[backend] = str(error)


if __name__ == "__main__":
    asked = from_json(Settings, json.load(sys.stdin))
    with closing(Tracer(Path(str(asked.reach)))):
        worker = Worker(asked)
    worker.close()
