"""The results of a run, and which of its failures are worth reading."""

import platform
import shlex
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Literal

from multikv_conformance.verdict.finding import AnyCase, Finding, Inapplicable, Mismatch, Notes
from multikv_contract import LEVELS, Level, Unsupported

Status = Literal["passed", "failed", "skipped", "known", "fixed"]


@dataclass(frozen=True)
class Result:
    """One check of one backend. `known` is a listed failure, and `fixed` a listed one that passed.

    `reproducer` is the failing case until it is saved, and `again` the command that then runs it.
    An `excused` skip is no gap. `needs` are the backend's earlier levels that the check runs on.
    """

    backend: str
    arguments: tuple[str, ...]
    row: str
    level: Level
    name: str
    status: Status = "passed"
    reason: str = ""
    finding: Finding | None = None
    reproducer: AnyCase | None = None
    again: str = ""
    notes: Notes = field(default_factory=Notes)
    seconds: float = 0.0
    order: int = 0
    excused: bool = False
    needs: tuple[Level, ...] = ()

    @property
    def case(self) -> str:
        return f"{self.row}/{self.level}/{self.name}"

    def of(self, check: Callable[[], Notes | None]) -> "Result":
        """This result, filled in by running a check."""
        started = time.perf_counter()
        try:
            result = replace(self, notes=check() or Notes())
        except Unsupported as skip:
            result = replace(
                self, status="skipped", reason=str(skip), excused=isinstance(skip, Inapplicable)
            )
        except Mismatch as failure:
            result = replace(
                self, status="failed", finding=failure.finding, reproducer=failure.case
            )
        return replace(result, seconds=time.perf_counter() - started)

    def replayed_by(self, path: str, command: str = "golden check") -> "Result":
        path = f"./{path}" if path.startswith("-") and path != "-" else path
        return replace(self, again=shlex.join(["multikv", *command.split(), path, *self.arguments]))


@dataclass(frozen=True)
class Scope:
    """What a run set out to judge of one backend, and what was amiss before any check ran.

    levels: those of which some answer must be judged.
    miniatures: the rows of which one must run.
    due: behaviours that apply to it. declared: those that it says it has.
    lacks: what it declares that it does not have.
    optional: it gets only a share of the checks, which may be none.
    remarks: what its report says besides, which does not change the verdict.
    """

    backend: str
    levels: tuple[Level, ...] = ()
    miniatures: tuple[str, ...] = ()
    due: tuple[str, ...] = ()
    declared: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()
    optional: bool = False
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Run:
    """`facts` say what ran: versions, seed and judge. `notes` are warnings and paths left out."""

    results: list[Result]
    facts: dict[str, str]
    notes: list[str]
    seconds: float
    scopes: list[Scope] = field(default_factory=list)
    strict: bool = False

    @property
    def totals(self) -> Counter[Status]:
        return Counter(result.status for result in self.results)

    @property
    def backends(self) -> list[str]:
        """One whose share of the checks is empty has no verdict, unless something is amiss."""
        judged = {result.backend for result in self.results}
        scopes = (s for s in self.scopes if s.backend in judged or s.doubts or not s.optional)
        names = [scope.backend for scope in scopes] + [r.backend for r in self.results]
        return list(dict.fromkeys(names))

    @property
    def findings(self) -> list[Result]:
        """The failures that are shown in full."""
        return [result for result in self.results if result.again]

    def table(self, backend: str) -> dict[str, list[Counter[Status]]]:
        """For each row, the statuses at each level."""
        rows: dict[str, list[Counter[Status]]] = {}
        for result in self.results:
            if result.backend == backend:
                cells = rows.setdefault(result.row, [Counter() for _ in LEVELS])
                cells[LEVELS.index(result.level)][result.status] += 1
        return rows


def blocked_by(level: Level) -> str:
    return f"the level {level} fails first"


def without_cascades(results: list[Result]) -> list[Result]:
    """A failure says nothing new if a level that it runs on has failed on the same row."""
    failed = {(r.backend, r.row, r.level) for r in results if r.status == "failed"}
    kept = []
    for result in results:
        causes = [level for level in result.needs if (result.backend, result.row, level) in failed]
        if result.status == "failed" and causes:
            reason = blocked_by(causes[0])
            result = replace(result, status="skipped", reason=reason, finding=None, reproducer=None)
        kept.append(result)
    return kept


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("multikv", "torch", "transformers", "triton", "numba"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found
