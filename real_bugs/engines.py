"""How each engine is copied and checked."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from multikv_conformance.backends.llama_cpp.build import SOURCE_VARIABLE
from real_bugs.attempt import ROOT, Attempt, command_attempt, first_on_path
from real_bugs.copies import lasting_copy, linked_copy
from real_bugs.forked import forked_attempts
from real_bugs.listing import Bug


@dataclass(frozen=True)
class Engine:
    """`name` is that of its list and its session. The edits fit `release`."""

    name: str
    title: str
    release: str
    copy: Callable[[Path, Bug | None], AbstractContextManager[Path]]
    attempts: Callable[[Path, Sequence[int], Bug | None], list[Attempt]]
    at_once: int = os.cpu_count() or 1

    @property
    def page(self) -> Path:
        return ROOT / "docs" / f"{self.name.replace('_', '-')}-bugs.md"


def _llama_cpp_attempts(copy: Path, seeds: Sequence[int], bug: Bug | None) -> list[Attempt]:
    env = {SOURCE_VARIABLE: str(copy)}
    return [command_attempt(["--backend=llama.cpp"], env, seed) for seed in seeds]


def _sglang_attempts(copy: Path, seeds: Sequence[int], bug: Bug | None) -> list[Attempt]:
    options = ["--backend=sglang", "--workers=0"]
    return [command_attempt(options, first_on_path(copy), seed) for seed in seeds]


ENGINES = {
    engine.name: engine
    for engine in (
        Engine("vllm", "vLLM", "vLLM 0.35.0", linked_copy, forked_attempts),
        Engine(
            "llama_cpp",
            "llama.cpp",
            "the llama.cpp of llama-cpp-python 0.3.38",
            lasting_copy,
            _llama_cpp_attempts,
            at_once=1,
        ),
        Engine("sglang", "SGLang", "SGLang 1.0.1", linked_copy, _sglang_attempts),
    )
}
