"""Real llama.cpp as a backend: its library, built from a checkout. See docs/llama-cpp.md."""

import shlex
import sys
from collections.abc import Collection
from functools import cache, partial
from pathlib import Path

from multikv_conformance.backends.candidate import Workaround
from multikv_conformance.backends.llama_cpp.build import build, find_source
from multikv_conformance.backends.llama_cpp.choices import SETTINGS
from multikv_conformance.backends.llama_cpp.convert import convert
from multikv_conformance.backends.llama_cpp.known import KINDS, workarounds
from multikv_conformance.backends.protocol.client import EngineBackend
from multikv_conformance.verdict.finding import Finding
from multikv_contract.sequences import SequenceCase, Sequences, Setup

__all__ = ["LlamaCppBackend", "Strict"]

_SERVE = [
    sys.executable,
    "-P",
    "-m",
    "multikv_cli",
    "serve",
    "--backend",
    f"{__name__}.engine:LlamaCpp",
]


class LlamaCppBackend:
    """A failed assertion aborts the library's process, so the next case starts another."""

    name = "llama.cpp"
    settings = SETTINGS
    kinds: Collection[str] = tuple(KINDS)

    def __init__(self) -> None:
        checkout = find_source()
        self._convert = cache(partial(convert, checkout))
        build(checkout)  # here, so that a missing compiler is no failure of a check
        self._engine: EngineBackend | None = None

    def sequences(self, folder: Path, setup: Setup) -> Sequences:
        self._convert(folder.name)
        if self._engine is None or self._engine.stopped:
            self._engine = EngineBackend(shlex.join(_SERVE))
        return self._engine.sequences(folder, setup)

    def workarounds(self, case: SequenceCase, finding: Finding) -> dict[str, list[Workaround]]:
        found = ((kind, ways) for kind, ways in workarounds(case, finding) if kind in self.kinds)
        return {f"known failure {kind}: {KINDS[kind]}": ways for kind, ways in found}

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()


class Strict(LlamaCppBackend):
    """Knows of no failure, so that a reproducer fails in full."""

    kinds = ()
