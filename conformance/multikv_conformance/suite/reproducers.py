"""The failures that a report shows in full, and how each is run again."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from multikv_conformance.runner.check import saved
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.results import Result
from multikv_contract import Level


def with_reproducers(results: list[Result], settings: Settings, folder: Path) -> Iterator[Result]:
    """Saves each backend's first failure as a golden file, and any other that is independent."""
    reported: dict[str, set[Level]] = {}
    for result in results:
        levels = reported.get(result.backend, set())
        is_new = result.finding and levels.isdisjoint((*result.needs, result.finding.level))
        if result.status == "failed" and result.finding and is_new and not result.again:
            reported[result.backend] = levels | {result.level, result.finding.level}
            if result.reproducer is None:
                options = ["--case", result.case, "--seed", str(settings.seed)]
                options += ["--thorough"] if settings.thorough else []
                options += ["--judge", settings.judge] if settings.judge != "exact" else []
                result = replace(
                    result, again=shlex.join(["multikv", "check", *result.arguments, *options])
                )
            else:
                number = list(reported).index(result.backend) + 1
                suffix = f"-{number}" if number > 1 else ""
                result = saved(result, folder / f"{result.row}-{result.level}{suffix}.json")
        yield result
