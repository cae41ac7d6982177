"""What a judge reports: the first thing that differs, both values, and the rule."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from multikv_contract import Case, Level, MultikvError, Unsupported
from multikv_contract.sequences import SequenceCase

AnyCase = Case | SequenceCase
Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Finding:
    """`subject` is the cache, group, count or event at fault. `changes` is a diff by meaning.

    For a trace, `changes` is the block's story, and `checker` names the rule.
    """

    level: Level
    subject: str
    difference: str
    rule: str
    changes: tuple[str, ...] = ()
    checker: str = ""
    log: tuple[str, ...] = ()  # the backend's traceback, and what it printed


@dataclass
class Notes:
    """What a check saw on its way: behaviours, and the reasons for cases that it left out.

    `departures` say how a valid plan differs from its policy's. `got` and `due` hold the two
    terms of each ratio to the reference, under `measure: subject`. `served` and `left` count a
    store's calls, and those that it left to the reference.
    """

    seen: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    departures: list[str] = field(default_factory=list)
    got: Counter[str] = field(default_factory=Counter)
    due: Counter[str] = field(default_factory=Counter)
    served: Counter[str] = field(default_factory=Counter)
    left: Counter[str] = field(default_factory=Counter)

    def measure(self, measure: str, subject: str, got: int, due: int) -> None:
        self.got[f"{measure}: {subject}"] += got
        self.due[f"{measure}: {subject}"] += due

    def add(self, other: "Notes") -> None:
        self.seen.update(other.seen)
        self.skipped.update(other.skipped)
        self.warnings += other.warnings
        self.departures += other.departures
        self.got.update(other.got)
        self.due.update(other.due)
        self.served.update(other.served)
        self.left.update(other.left)


class Inapplicable(Unsupported):
    """A skip that is no fault of the backend's, and so no gap."""


class Mismatch(MultikvError):
    """A backend broke a rule. `case` reproduces it, and is set by whoever knows the whole case."""

    code = "mismatch"

    def __init__(self, finding: Finding) -> None:
        super().__init__(
            f"{finding.level} · {finding.subject}: {finding.difference}. {finding.rule}"
        )
        self.finding = finding
        self.case: AnyCase | None = None


def mismatch(
    level: Level, subject: str, field: str, expected: object, got: object, rule: str
) -> Mismatch:
    """
    >>> mismatch("index", "counts", "num_groups", 3, 2, "").finding.difference
    'num_groups: expected 3, got 2'
    """
    difference = f"{field}: expected {_shown(expected)}, got {_shown(got)}"
    return Mismatch(Finding(level, subject, difference, rule))


def differences(
    expected: object, got: object, path: Path = ()
) -> Iterator[tuple[Path, object, object]]:
    """Where `got` differs. Only the keys that `expected` has count; lists count whole.

    >>> list(differences({"a": [1, 2]}, {"a": [1, 3, 4], "b": 0}))
    [(('a', 1), 2, 3), (('a', 2), None, 4)]
    """
    if expected == got:
        return
    if isinstance(expected, dict) and isinstance(got, dict):
        for key, value in expected.items():
            yield from differences(value, got.get(key), (*path, key))
    elif isinstance(expected, list) and isinstance(got, list):
        for place, (wanted, given) in enumerate(zip_longest(expected, got)):
            yield from differences(wanted, given, (*path, place))
    else:
        yield path, expected, got


def field_name(path: Path) -> str:
    """
    >>> field_name(("caches", 2))
    'caches[2]'
    """
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")


def _shown(value: object) -> str:
    text = "none" if value is None else str(value)
    return text if len(text) <= 200 else f"{text[:200]}…"
