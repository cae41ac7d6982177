"""What a report says of a checkout's changes. It stays short, however many they are."""

from collections.abc import Collection, Mapping
from itertools import groupby

from multikv_conformance.checkout.changes import Change
from multikv_conformance.verdict.words import listed

_MOST_FILES, _MOST_SPANS = 10, 8


def gaps(changes: list[Change], seen: Mapping[str, set[int]]) -> list[str]:
    lines = []
    for change in changes:
        if change.obstacle:
            lines.append(f"{change.name}: {change.obstacle}")
        elif missed := change.missed(seen[change.path]):
            lines.append(f"{change.name}: {spans(missed, change.code)} never ran")
    return _bounded(lines, "were not reached in full")


def remarks(base: str, changes: list[Change], seen: Mapping[str, set[int]]) -> list[str]:
    if not changes:
        return [f"no change to the engine's code since {base}"]
    ran = [(c, c.witnesses.keys() - c.missed(seen[c.path])) for c in changes if c.witnesses]
    count, total = sum(len(lines) for _, lines in ran), sum(len(c.witnesses) for c in changes)
    heading = f"changed since {base}: {len(changes):,} file{'s' * (len(changes) > 1)}"
    heading += f"; {count:,} of {total:,} changed lines ran" if total else ""
    files = [f"{change.name}: {spans(lines, change.code)} ran" for change, lines in ran if lines]
    return [heading, *_bounded(files, "have lines that ran")]


def spans(lines: Collection[int], code: tuple[int, ...]) -> str:
    """A span passes over lines that have no code.

    >>> spans([1, 2, 5, 7], code=(1, 2, 5, 6, 7))
    '1-5, 7'
    """
    runs = [list(run) for is_in, run in groupby(code, set(lines).__contains__) if is_in]
    words = [f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in runs]
    return ", ".join(listed(words, _MOST_SPANS))


def _bounded(lines: list[str], words: str) -> list[str]:
    if len(lines) <= _MOST_FILES + 1:
        return lines
    return [*lines[:_MOST_FILES], f"{len(lines) - _MOST_FILES:,} more changed files {words}"]
