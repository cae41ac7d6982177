"""Real llama.cpp as a backend: its library, built from a checkout. See docs/llama-cpp.md."""

import shlex
import sys
from pathlib import Path

from multikv_conformance.backends.llama_cpp.build import build, find_source
from multikv_conformance.backends.llama_cpp.convert import convert
from multikv_conformance.backends.llama_cpp.known import WORKAROUNDS
from multikv_conformance.backends.protocol.client import EngineBackend
from multikv_contract.sequences import Sequences, Setup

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
    workarounds = WORKAROUNDS
    # A value that stands twice is drawn twice as often. engine.Choices says what they mean.
    settings = {  # noqa: RUF012
        "unified": (True, False),
        "micro_batch": (8, 16, 32, 64, 512),
        "swa_full": (False, False, False, True),
        "cache": (*["f32"] * 6, "f16", "f16 flash", "f16 flash", "q8_0 flash"),
        "checkpoints": (True, False),
        "all_logits": (True, False),
    }

    def __init__(self) -> None:
        self._checkout = find_source()
        build(self._checkout)  # here, so that a missing compiler is no failure of a check
        self._engine: EngineBackend | None = None

    def sequences(self, folder: Path, setup: Setup) -> Sequences:
        convert(self._checkout, folder.name)
        if self._engine is None or self._engine.stopped:
            self._engine = EngineBackend(shlex.join(_SERVE))
        return self._engine.sequences(folder, setup)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()


class Strict(LlamaCppBackend):
    """Knows of no failure, so that a reproducer fails in full."""

    workarounds = {}  # noqa: RUF012
