"""One process's share of a run: its candidates, and what has failed in it so far."""

import json
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.files import write_atomically
from multikv_conformance.runner.check import Check
from multikv_conformance.suite.catalogue import catalogue
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.results import Result, Scope, blocked_by
from multikv_contract import LEVELS, Level
from multikv_contract.formats import to_json


class Worker:
    """The workers of one machine tell each other of a failure by a file in the folder `shared`."""

    def __init__(self, settings: Settings, shared: Path | None = None) -> None:
        self._settings, self._shared = settings, shared if shared and shared.is_dir() else None
        self._candidates = [load_candidate(arguments) for arguments in settings.backends]
        self._first_failure: dict[tuple[str, str], Level] = {}

    def checks(self) -> list[Check]:
        """The selected checks of this shard. The backends take each one after another."""
        settings = self._settings
        by_case: dict[str, list[Check]] = {}
        for candidate in self._candidates:
            for check in catalogue(candidate, settings):
                if any(matches(check.case, glob) for glob in settings.cases or ["*"]):
                    by_case.setdefault(check.case, []).append(check)
        cases = sorted(by_case.values(), key=lambda checks: LEVELS.index(checks[0].level))
        number, shards = settings.shard
        checks = [check for checks in cases[number - 1 :: shards] for check in checks]
        return [replace(check, order=order) for order, check in enumerate(checks)]

    def scopes(self) -> list[Scope]:
        return [Scope(candidate.backend.name) for candidate in self._candidates]

    def run(self, check: Check) -> Result:
        candidate, blank, settings = check.candidate, check.blank, self._settings
        failed = self._first_failure.get(candidate.arguments)
        if failed and LEVELS.index(failed) < LEVELS.index(check.level):
            return replace(blank, status="skipped", reason=blocked_by(failed))
        name = f"failed-{self._candidates.index(candidate)}-{check.level}"
        flag = self._shared and self._shared / name
        has_failed = failed == check.level or (flag and flag.exists())
        if has_failed and _is_costly(check) and not settings.thorough:
            reason = f"the level {check.level} has failed already"
            return replace(blank, status="skipped", reason=reason)
        listed = [why for glob, why in settings.known.items() if matches(check.case, glob)]
        lines: list[str] | None = [] if settings.traces and check.level == "allocate" else None
        result = check.result(
            settings.judge, shrinks=failed != check.level and not listed, lines=lines
        )
        if settings.traces and lines:
            name = re.sub(r"[^\w.]+", "-", f"{blank.backend:.60} {check.row:.60} {check.name}")
            write_atomically(Path(settings.traces, f"{check.order}-{name}.jsonl"), "".join(lines))
        if listed and result.status != "skipped" and not candidate.stopped:
            return replace(result, status="known" if result.finding else "fixed", reason=listed[0])
        if result.status == "failed":
            self._first_failure[candidate.arguments] = check.level
            if flag:
                flag.touch()
        return result

    def close(self) -> None:
        for candidate in self._candidates:
            candidate.close()

    @staticmethod
    def encode(result: Result) -> str:
        return json.dumps(to_json(result))


def is_workload(check: Check) -> bool:
    return check.name.startswith("workloads-")


def _is_costly(check: Check) -> bool:
    """The other checks take milliseconds, and show how far a failure reaches."""
    return check.level in ("store", "forward") or check.row == "generated" or is_workload(check)


def matches(case: str, glob: str) -> bool:
    """A glob matches a whole case, or its first parts.

    >>> matches("glm-ring/store/mixed", "glm-*/store"), matches("glm-ring/store/mixed", "glm")
    (True, False)
    """
    return fnmatchcase(case, glob) or fnmatchcase(case, f"{glob}/*")
