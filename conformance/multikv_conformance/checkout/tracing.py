"""Measuring changed lines with coverage.py, in each process that runs a backend.

The processes share a folder. One file in it lists the changes, and each process adds to another
what it has seen after every check, so that a crash loses only the lines of that check.
"""

import json
import os
import pickle
import re
import sys
import threading
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from multikv_conformance.checkout.changes import Change

_CHANGES, _SEEN = "changes", "seen"
Seen = defaultdict[str, set[int]]


def ask_for(changes: list[Change], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / _CHANGES).write_bytes(pickle.dumps(changes))
    (folder / _SEEN).touch()


def seen_in(folder: Path) -> Seen:
    """The witnesses that ran, by file."""
    seen: Seen = defaultdict(set)
    for line in (folder / _SEEN).read_bytes().splitlines():
        with suppress(ValueError):  # a process is writing it, or died as it did
            path, lines = json.loads(line)
            seen[path].update(lines)
    return seen


def imported(paths: set[str]) -> set[str]:
    """Those that this process has imported already."""
    names = {os.path.basename(path) for path in paths}
    modules = (each for each in list(sys.modules.values()) if issubclass(type(each), type(sys)))
    files = (object.__getattribute__(each, "__dict__").get("__file__") for each in modules)
    return paths & {os.path.realpath(f) for f in files if f and os.path.basename(f) in names}


class Tracer:
    """Before Python 3.12 tracing slows all code, so it is on only while there is something to see:
    from the import of a changed file until some process has run all of its changed lines.
    """

    def __init__(self, folder: Path) -> None:
        import coverage

        self._folder, self._thread, self._is_on = folder, threading.get_ident(), False
        self._waiting: list[Change] = pickle.loads((folder / _CHANGES).read_bytes())
        paths = {change.path for change in self._waiting}
        self._names, self._loaded = {os.path.basename(path) for path in paths}, imported(paths)
        self._counts_calls = any(
            min(w) < 0 for c in self._waiting for w in c.witnesses.values() if w
        )
        self._coverage = coverage.Coverage(
            data_file=None,
            config_file=False,
            branch=self._counts_calls,
            include=[re.sub(r"[][*?$]", "?", path) for path in paths],
        )
        if sys.version_info >= (3, 12) and not self._counts_calls:
            self._coverage.set_option("run:core", "sysmon")
        self._switch(True)  # the first start imports modules, which a hook must not
        self.save()
        sys.addaudithook(self._notice_imports)

    def save(self) -> None:
        seen = seen_in(self._folder)
        if self._is_on:
            with warnings.catch_warnings(action="ignore"):
                data = self._coverage.get_data()
            for path in {change.path for change in self._waiting} & self._loaded:
                lines = set(data.lines(path) or ())
                if self._counts_calls:
                    lines.update(start for start, _ in data.arcs(path) or () if start < 0)
                if new := lines - seen[path]:
                    seen[path] |= new
                    with (self._folder / _SEEN).open("ab", buffering=0) as file:
                        file.write(f"\n{json.dumps([path, sorted(new)])}".encode())
        self._waiting = [each for each in self._waiting if each.missed(seen[each.path])]
        self._switch(self._has_work())

    def close(self) -> None:
        self.save()
        self._waiting, self._names = [], set()
        self._switch(False)

    def _notice_imports(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            file = getattr(arguments[0], "co_filename", "")
            if os.path.basename(file) in self._names:
                self._loaded.add(os.path.realpath(file))
                if threading.get_ident() == self._thread and self._has_work():
                    self._switch(True)

    def _has_work(self) -> bool:
        return any(change.path in self._loaded for change in self._waiting)

    def _switch(self, on: bool) -> None:
        if on != self._is_on:
            self._is_on = on
            with warnings.catch_warnings(action="ignore"):
                (self._coverage.start if on else self._coverage.stop)()
