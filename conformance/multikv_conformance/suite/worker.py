"""One process's share of a run: its candidates, and what has failed in it so far."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.cases.shrink import is_small, shrink
from multikv_conformance.judges.finding import Mismatch
from multikv_conformance.judges.trial import Trial
from multikv_conformance.reports.results import Result, blocked_by
from multikv_conformance.suite.catalogue import Check, catalogue
from multikv_conformance.suite.settings import Settings
from multikv_contract import LEVELS, Case, Level
from multikv_contract.formats import to_json


@dataclass(frozen=True)
class Task:
    """`order` is the check's place in the whole run, which is the same in every process."""

    candidate: Candidate
    check: Check
    order: int

    @property
    def blank(self) -> Result:
        """Its result, before it has run."""
        name, check = self.candidate.backend.name, self.check
        arguments = self.candidate.arguments
        return Result(name, arguments, check.row, check.level, check.name, order=self.order)


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._candidates = [load_candidate(arguments) for arguments in settings.backends]
        self._first_failure: dict[tuple[str, str], Level] = {}

    def tasks(self) -> list[Task]:
        """The selected checks of this shard. The backends take each check one after another."""
        settings = self._settings
        by_case: dict[str, list[tuple[Candidate, Check]]] = {}
        for candidate in self._candidates:
            for check in catalogue(candidate, settings):
                if any(matches(check.case, glob) for glob in settings.cases or ["*"]):
                    by_case.setdefault(check.case, []).append((candidate, check))
        cases = sorted(by_case.values(), key=lambda pairs: LEVELS.index(pairs[0][1].level))
        number, shards = settings.shard
        pairs = [pair for pairs in cases[number - 1 :: shards] for pair in pairs]
        return [Task(*pair, order) for order, pair in enumerate(pairs)]

    def run(self, task: Task) -> Result:
        candidate, check = task.candidate, task.check
        blank = task.blank
        failed = self._first_failure.get(candidate.arguments)
        if failed and LEVELS.index(failed) < LEVELS.index(check.level):
            return replace(blank, status="skipped", reason=blocked_by(failed))
        if failed == check.level and _is_costly(check) and not self._settings.thorough:
            return replace(blank, status="skipped", reason=f"the level {failed} has failed already")
        listed = [why for glob, why in self._settings.known.items() if matches(check.case, glob)]
        is_first = failed != check.level and not listed
        result = blank.of(lambda: self._judge(task, shrinks=is_first))
        if listed and result.status != "skipped" and not candidate.stopped:
            return replace(result, status="known" if result.finding else "fixed", reason=listed[0])
        if result.status == "failed":
            self._first_failure[candidate.arguments] = check.level
        return result

    def close(self) -> None:
        for candidate in self._candidates:
            candidate.close()

    @staticmethod
    def encode(result: Result) -> str:
        return json.dumps(to_json(result))

    def _judge(self, task: Task, *, shrinks: bool) -> Counter[str] | None:
        try:
            return task.check.run()
        except Mismatch as failure:
            if not shrinks or failure.case is None or _is_kept_whole(task.check, failure.case):
                raise
            raise shrink(
                failure, Trial(failure.case, task.candidate, self._settings.judge)
            ) from None


def _is_kept_whole(check: Check, case: Case) -> bool:
    """A model needs all its caches, and a small named topology reads best as it is."""
    is_named = check.row != "generated" and not case.events
    return check.level == "forward" or (is_named and is_small(case))


def _is_costly(check: Check) -> bool:
    """The other checks take milliseconds, and show how far a failure reaches."""
    return check.level in ("store", "forward") or check.row == "generated"


def matches(case: str, glob: str) -> bool:
    """A glob matches a whole case, or its first parts.

    >>> matches("glm-ring/store/mixed", "glm-*/store"), matches("glm-ring/store/mixed", "glm")
    (True, False)
    """
    return fnmatchcase(case, glob) or fnmatchcase(case, f"{glob}/*")
