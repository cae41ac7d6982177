"""The failures that a report shows in full, and how each is run again."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from multikv_conformance.runner.check import saved
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.results import Result


def with_reproducers(results: list[Result], settings: Settings, folder: Path) -> Iterator[Result]:
    """Saves each backend's first failure as a golden file."""
    reported: list[str] = []
    for result in results:
        if result.status == "failed" and not result.again and result.backend not in reported:
            reported.append(result.backend)
            if result.reproducer is None:
                options = ["--case", result.case, "--seed", str(settings.seed)]
                options += ["--thorough"] if settings.thorough else []
                options += ["--judge", settings.judge] if settings.judge != "exact" else []
                result = replace(
                    result, again=shlex.join(["multikv", "check", *result.arguments, *options])
                )
            else:
                suffix = f"-{len(reported)}" if len(reported) > 1 else ""
                result = saved(result, folder / f"{result.row}-{result.level}{suffix}.json")
        yield result
