"""One process's share of a run: its candidates, and what has failed in it so far."""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from zlib import crc32

from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.files import write_atomically
from multikv_conformance.runner.check import Check
from multikv_conformance.runner.device import is_broken
from multikv_conformance.suite.selection import Selection, matches
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.results import Result, Scope, blocked_by
from multikv_contract import Level
from multikv_contract.formats import to_json
from multikv_models.checkpoints import CHECKPOINTS


class Worker:
    """The workers of one machine tell each other of a failure by a file in the folder `shared`."""

    def __init__(self, settings: Settings, shared: Path | None = None) -> None:
        self._settings, self._shared = settings, shared if shared and shared.is_dir() else None
        loaded = [load_candidate(arguments) for arguments in settings.backends]
        names = Counter(candidate.name for candidate in loaded)
        self._candidates = [
            replace(c, label=c.arguments[1]) if names[c.name] > 1 else c for c in loaded
        ]
        self._failed: set[tuple[str, str, Level]] = set()  # a backend, a row and a level

    @cached_property
    def _selection(self) -> Selection:
        return Selection(self._candidates, self._settings)

    def checks(self) -> list[Check]:
        return self._selection.checks

    def scopes(self) -> list[Scope]:
        return self._selection.scopes()

    def sources(self) -> dict[str, Path]:
        """The folder of each backend's engine, if it declares one."""
        declared = {c.name: getattr(c.backend.part, "source", None) for c in self._candidates}
        return {n: Path(s).resolve() for n, s in declared.items() if isinstance(s, str | PathLike)}

    def run(self, check: Check, write: Callable[[Path, str], None] = write_atomically) -> Result:
        candidate, blank, settings = check.candidate, check.blank, self._settings
        if settings.exit_first and (
            self._failed or (self._shared and any(self._shared.glob("failed-*")))
        ):
            return replace(blank, status="skipped", reason="--exit-first, and a check has failed")
        for level in check.needs:
            if self._has_failed(check, level):
                return replace(blank, status="skipped", reason=blocked_by(level))
        if _is_costly(check) and not settings.thorough and self._has_failed(check, check.level):
            reason = f"the level {check.level} has failed already on the same row"
            return replace(blank, status="skipped", reason=reason)
        failed = {level for name, _, level in self._failed if name == candidate.name}
        is_shown = failed.isdisjoint((*check.needs, check.level))
        listed = [why for glob, why in settings.known.items() if matches(check.case, glob)]
        lines: list[str] | None = [] if settings.traces and check.level == "allocate" else None
        result = check.result(settings.judge, shrinks=is_shown and not listed, lines=lines)
        broke = is_broken(candidate)
        if settings.traces and lines:
            name = re.sub(r"[^\w.]+", "-", f"{blank.backend:.60} {check.row:.60} {check.name}")
            write(Path(settings.traces, f"{check.order}-{name}.jsonl"), "".join(lines))
        if listed and result.status != "skipped" and not (candidate.stopped or broke):
            return replace(result, status="known" if result.finding else "fixed", reason=listed[0])
        if result.status == "failed":
            self._failed.add((candidate.name, check.row, check.level))
            if flag := self._flag(check, check.level):
                flag.touch()
        return result

    def _has_failed(self, check: Check, level: Level) -> bool:
        """On the check's backend and row."""
        flag = self._flag(check, level)
        return (check.candidate.name, check.row, level) in self._failed or bool(
            flag and flag.exists()
        )

    def _flag(self, check: Check, level: Level) -> Path | None:
        number = crc32(repr((check.candidate.name, check.row)).encode())
        return self._shared and self._shared / f"failed-{number}-{level}"

    def close(self) -> None:
        for candidate in self._candidates:
            candidate.close()

    @staticmethod
    def encode(result: Result) -> str:
        return json.dumps(to_json(result))


def is_workload(check: Check | Result) -> bool:
    return check.name.startswith("workloads-")


def is_generated(check: Check | Result) -> bool:
    """Whether its cases depend on the seed."""
    return check.row == "generated" or is_workload(check) or check.row in CHECKPOINTS


def _is_costly(check: Check) -> bool:
    """The other checks take milliseconds, and show how far a failure reaches."""
    return check.level in ("store", "forward") or is_generated(check)
