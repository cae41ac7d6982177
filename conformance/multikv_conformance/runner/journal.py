"""Results that outlive their process.

When a backend kills the command, its supervisor starts the command once more. That one runs no
check: it takes the results from the journal, and reports them.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from traceback import extract_tb
from typing import Protocol, TypeVar

from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_conformance.interrupts import Supervision
from multikv_conformance.machine import naming_missing_packages
from multikv_conformance.runner.crash import place, require_backends_fault
from multikv_conformance.runner.death import Death, death_of
from multikv_conformance.runner.watch import Watch, key_of
from multikv_conformance.verdict.results import Result
from multikv_contract import BadInput, MultikvError


class _Closes(Protocol):
    def close(self) -> None: ...


T = TypeVar("T")
Closing = TypeVar("Closing", bound=_Closes)


class Journal:
    """An engine is not `timed` here, for its connection does that. Close the journal after use."""

    def __init__(
        self,
        supervision: Supervision | None = None,
        *,
        timed: bool = True,
        before_debugger: Callable[[], None] = lambda: None,
    ) -> None:
        self.results: dict[str, Result] = {}
        self.deaths: list[Death] = []
        folder = supervision.folder if supervision else None
        self._path = folder / "journal" if folder else None
        if supervision and supervision.lost:
            self.deaths += filter(None, [death_of(supervision.folder, *supervision.lost)])
            self._read(supervision.folder / "journal")
        self.seconds = sum(result.seconds for result in self.results.values())  # before the death
        self.watch = Watch(
            folder, mortal=bool(supervision), timed=timed, before_debugger=before_debugger
        )

    def result(self, blank: Result, run: Callable[[], Result]) -> Result:
        """Runs a check in this process, unless an earlier one has died."""
        if not self.deaths:
            self.keep(self.watch.result(blank, run))
        return self.recall(blank)

    def keep(self, result: Result) -> None:
        self.results[key_of(result)] = result
        if self._path:
            with self._path.open("ab") as file:
                pickle.dump(result, file)

    def recall(self, blank: Result) -> Result:
        for death in self.deaths:
            if death.key == key_of(blank):
                return death.failure(blank)
        if self.deaths and key_of(blank) not in self.results:
            return replace(blank, status="skipped", reason="not run, for a backend crashed or hung")
        return self.results[key_of(blank)]

    def load(self, function: Callable[[], T], verb: str = "loaded") -> T:
        """Runs a backend's code outside any check: its import, constructor or attributes."""
        try:
            with naming_missing_packages():
                return self.watch.call(function)
        except (MultikvError, ProtocolError):
            raise
        except BaseException as error:
            require_backends_fault(error)
            words = f"{type(error).__name__}: {error}{place(extract_tb(error.__traceback__))}"
            raise BadInput(f"cannot be {verb}: {words}", "--backend") from None

    @contextmanager
    def loaded(self, function: Callable[[], Closing]) -> Iterator[Closing]:
        """Closes it afterwards; but not after a death, which may have come from just that."""
        backend = self.load(function)
        try:
            yield backend
        finally:
            if not self.deaths:
                self.load(backend.close, "closed")

    def close(self) -> None:
        self.watch.close()

    def _read(self, path: Path) -> None:
        with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
            while result := pickle.load(file):
                self.results[key_of(result)] = result
