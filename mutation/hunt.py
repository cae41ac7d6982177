"""Running the suite's checks on mutants: level by level, each mutant in a fork of one process."""

import gc
import os
import re
import resource
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, NoReturn

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.runner.check import Check
from multikv_conformance.suite.catalogue import catalogue
from multikv_conformance.suite.selection import matches
from multikv_conformance.suite.settings import Settings
from multikv_contract import Level, Unsupported
from mutation.mutants import ROOT, Mutant
from mutation.subject import Subject

_FORWARD = ("mixed-published-block", "ragged-published-block")
_MOST_MEMORY = 4 * 2**30
_COMPILING, _RETIMED = 120.0, 0.3  # seconds


@dataclass(frozen=True)
class _Timed:
    """A check, as it ran on the unmutated backend."""

    check: Check
    seconds: float
    lines: set[tuple[str, int]]


class Hunt:
    """One level of the default suite, less its dearest checks.

    Only that level of the subject is used, and for `forward` its store.
    """

    def __init__(
        self, subject: Subject, level: Level, paths: set[str], cases: tuple[str, ...], *, slow: bool
    ) -> None:
        self._subject, self._backend = subject, Completed(subject.backend(), "mutant")
        self._backend.levels = ("store", "forward") if level == "forward" else (level,)
        candidate = Candidate(self._backend, ("--backend", "mutant"), slow)
        checks = catalogue(candidate, Settings((), levels=(level,)))
        checks = [c for c in checks if any(matches(c.case, glob) for glob in cases or ["*"])]
        files = {str(ROOT / path): path for path in paths if not is_kernel(path)}
        self._timed = [_timed(check, files) for check in checks if _is_used(check)]
        self._kills: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._imports = {path for timed in self._timed for path, _ in timed.lines}
        gc.freeze()

    def check_control(self, mutant: Mutant) -> None:
        """An edit that changes nothing must survive every check, or the kills mean nothing."""
        unchanged = replace(mutant, end=mutant.start, new="")
        if case := self._first_failure(unchanged, self._timed):
            raise RuntimeError(f"{case} fails in a fork with no mutation")

    def killer(self, mutant: Mutant, seconds: float) -> str | None:
        """The first check that fails, crashes or hangs, among `seconds` of those that reach it."""
        checks = list(self._likeliest_first(mutant, seconds))
        case = self._first_failure(mutant, checks) if checks else None
        for place in (mutant.function, mutant.path) if case else ():
            self._kills[place][str(case)] += 1
        return case

    def _first_failure(self, mutant: Mutant, checks: list[_Timed]) -> str | None:
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            self._try(mutant, checks, writing)
        os.close(writing)
        with os.fdopen(reading, "rb") as progress:
            begun = len(progress.read())
        return checks[max(begun - 1, 0)].check.case if os.waitpid(child, 0)[1] else None

    def _likeliest_first(self, mutant: Mutant, seconds: float) -> Iterator[_Timed]:
        """What killed its neighbours; then the cheapest check of each row, and of each name."""
        reaching = self._reaching(mutant)
        earlier: Counter[str] = Counter()
        ranks = {}
        for timed in sorted(reaching, key=lambda timed: timed.seconds):
            check = timed.check
            repeats = (
                0 if check.row == "generated" else min(earlier[check.row], earlier[check.name])
            )
            earlier.update((check.row, check.name))
            own, near = (self._kills[p][check.case] for p in (mutant.function, mutant.path))
            ranks[check.case] = -(10 * own + near) / timed.seconds, repeats, timed.seconds
        for timed in sorted(reaching, key=lambda timed: ranks[timed.check.case]):
            if seconds > 0:
                seconds -= timed.seconds
                yield timed

    def _reaching(self, mutant: Mutant) -> list[_Timed]:
        if is_kernel(mutant.path):  # no tracer sees into a kernel
            return self._timed
        if _runs_at_import(mutant):
            return self._timed if mutant.path in self._imports else []
        lines = {(mutant.path, line) for line in mutant.lines}
        return [timed for timed in self._timed if timed.lines & lines]

    def _try(self, mutant: Mutant, checks: list[_Timed], progress: int) -> NoReturn:
        status = 1
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            compiles = is_kernel(mutant.path) and "/cpu/" in mutant.path
            self._subject.mutate(mutant)
            if compiles:
                _keep_no_kernels()
            self._backend.part = self._subject.backend()
            for timed in checks:
                os.write(progress, b".")
                patience = 0.4 + 3 * timed.seconds + compiles * _COMPILING
                signal.setitimer(signal.ITIMER_PROF, patience)
                with suppress(Unsupported):  # a skip is no failure
                    timed.check.run()
            status = 0
        finally:
            os._exit(status)


def is_kernel(path: str) -> bool:
    return "/kernels/" in path


def _runs_at_import(mutant: Mutant) -> bool:
    """It is in no function, or in one that a constant of its module calls."""
    name = mutant.function.rpartition(".")[2]
    if not name or name.lstrip("_")[0].isupper():
        return True
    source = (ROOT / mutant.path).read_text(encoding="utf-8")
    return bool(re.search(rf"^\w+ = {name}\(", source, re.MULTILINE))


def _keep_no_kernels() -> None:
    """numba would load the unmutated code from its cache, or save the mutant's there."""
    from multikv_optimized.kernels.cpu import native

    native.cache_folder = lambda: None  # type: ignore[assignment]


def _is_used(check: Check) -> bool:
    """A mutant that these checks kill, the whole suite kills too."""
    if check.level == "forward" and check.name not in _FORWARD:
        return False
    return check.level in ("plan", "index") or not check.row.endswith("-deep")


def _timed(check: Check, files: dict[str, str]) -> _Timed:
    """Raises `Mismatch` if the backend fails without a mutation."""
    lines: set[tuple[str, int]] = set()

    def in_file(frame: FrameType, event: str, argument: object) -> Callable[..., Any]:
        lines.add((files[frame.f_code.co_filename], frame.f_lineno))
        return in_file

    if files:
        sys.settrace(lambda frame, *_: in_file if frame.f_code.co_filename in files else None)
    try:
        seconds = _seconds(check)
    finally:
        sys.settrace(None)
    # A first run also imports, compiles and draws cases.
    return _Timed(check, seconds if seconds < _RETIMED else _seconds(check), lines)


def _seconds(check: Check) -> float:
    started = time.process_time()
    with suppress(Unsupported):
        check.run()
    return max(time.process_time() - started, 1e-4)
