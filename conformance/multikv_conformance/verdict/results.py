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

from multikv_conformance.verdict.finding import Finding, Mismatch, Notes
from multikv_contract import LEVELS, Case, Level, Unsupported

Status = Literal["passed", "failed", "skipped", "known", "fixed"]


@dataclass(frozen=True)
class Result:
    """One check of one backend. `known` is a listed failure, and `fixed` a listed one that passed.

    `reproducer` is the failing case until it is saved, and `again` the command that then runs it.
    """

    backend: str
    arguments: tuple[str, ...]
    row: str
    level: Level
    name: str
    status: Status = "passed"
    reason: str = ""
    finding: Finding | None = None
    reproducer: Case | None = None
    again: str = ""
    notes: Notes = field(default_factory=Notes)
    seconds: float = 0.0
    order: int = 0

    @property
    def case(self) -> str:
        return f"{self.row}/{self.level}/{self.name}"

    def of(self, check: Callable[[], Notes | None]) -> "Result":
        """This result, filled in by running a check."""
        started = time.perf_counter()
        try:
            result = replace(self, notes=check() or Notes())
        except Unsupported as skip:
            result = replace(self, status="skipped", reason=str(skip))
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
    """What a run set out to judge of one backend."""

    backend: str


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
        return list(dict.fromkeys(result.backend for result in self.results))

    @property
    def findings(self) -> list[Result]:
        """The failures that are shown in full."""
        return [result for result in self.results if result.again]

    @property
    def checked_nothing(self) -> bool:
        return not set(self.totals) - {"skipped"}

    @property
    def passed(self) -> bool:
        return not self.totals["failed"] and not self.checked_nothing

    def skips(self) -> Counter[tuple[str, str]]:
        """How many checks each backend skipped for each reason."""
        return Counter((r.backend, r.reason) for r in self.results if r.status == "skipped")

    def notes_of(self, backend: str) -> Notes:
        notes = Notes()
        for result in self.results:
            if result.backend == backend:
                notes.add(result.notes)
        return notes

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
    """Once a backend fails at a level, its failures at later levels say nothing new."""
    first: dict[str, int] = {}
    for result in results:
        if result.status == "failed":
            rank = LEVELS.index(result.level)
            first[result.backend] = min(rank, first.get(result.backend, rank))
    kept = []
    for result in results:
        rank = first.get(result.backend, len(LEVELS))
        if result.status == "failed" and LEVELS.index(result.level) > rank:
            reason = blocked_by(LEVELS[rank])
            result = replace(result, status="skipped", reason=reason, finding=None, reproducer=None)
        kept.append(result)
    return kept


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("multikv", "torch", "transformers", "triton", "numba"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found
