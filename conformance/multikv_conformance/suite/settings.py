"""What a run of the suite is asked to do. It travels to every worker as JSON."""

from dataclasses import dataclass, field

from multikv_conformance.runner.planned import Judge
from multikv_contract import Level


@dataclass(frozen=True)
class Settings:
    """`backends` are pairs such as ("--backend", "optimized"). `cases` and `known` are globs.

    `model` is a user's config as JSON text. The suite then runs on its miniature alone.
    `traces` is a folder. `base` is a revision of the engine's checkout, and `reach` the folder
    in which its changed lines are counted.
    """

    backends: tuple[tuple[str, str], ...]
    levels: tuple[Level, ...] = ()
    judge: Judge = "exact"
    seed: int = 0
    thorough: bool = False
    cases: tuple[str, ...] = ()
    shard: tuple[int, int] = (1, 1)
    known: dict[str, str] = field(default_factory=dict)
    model: str | None = None
    traces: str | None = None
    base: str | None = None
    reach: str | None = None
    exit_first: bool = False
