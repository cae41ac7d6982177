"""survivors.toml: why each surviving mutant survives."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Explanation:
    """An `equivalent` mutant keeps the contract. A `gap` breaks it, and the suite cannot tell."""

    verdict: Literal["equivalent", "gap"]
    why: str


def explanations() -> dict[str, Explanation]:
    """By the mutant's id, which begins each of an entry's `mutants`."""
    listed = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {
        mutant.split()[0]: Explanation(verdict, entry["why"])
        for verdict in ("equivalent", "gap")
        for entry in listed.get(verdict, ())
        for mutant in entry["mutants"]
    }
