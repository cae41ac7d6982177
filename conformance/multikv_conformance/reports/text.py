"""The words of a report, whatever its format. Users' text is made printable here."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from multikv_conformance.reports.results import Result, Run, Status

_MOST_CHANGES = 12


def printable(text: str) -> str:
    r"""Text that cannot move a terminal's cursor, start a line or reorder its neighbours.

    >>> print(printable("a\x1b[2J\nb é"))
    a\x1b[2J\nb é
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def cell(statuses: Counter[Status]) -> str:
    """
    >>> cell(Counter(passed=3, skipped=1)), cell(Counter(passed=2, failed=1)), cell(Counter())
    ('3 ok, 1 skip', '1 FAIL, 2 ok', '-')
    """
    words: dict[Status, str] = {"failed": "FAIL", "passed": "ok", "skipped": "skip"}
    words |= {"known": "known", "fixed": "fixed"}
    return ", ".join(f"{statuses[s]} {word}" for s, word in words.items() if statuses[s]) or "-"


def listed(changes: tuple[str, ...] | list[str], most: int = _MOST_CHANGES) -> list[str]:
    """The first changes, and how many more there are."""
    more = len(changes) - most
    return [*changes[:most], *([f"and {more} more"] if more > 0 else [])]


def failure(result: Result) -> str:
    """The case, the first thing that differs, both values, the rule, and how to run it again."""
    finding = result.finding
    assert finding is not None
    details = [finding.difference, finding.rule, *(f"  {c}" for c in listed(finding.changes))]
    details += [f"again: {result.again}"] if result.again else []
    lines = [f"{result.row} · {finding.level} · {finding.subject}", *(f"  {d}" for d in details)]
    return "\n".join(map(printable, lines))


def remarks(run: Run) -> list[str]:
    """Skips with their reasons, listed failures, and warnings."""
    lines = [f"{name}: {count} skipped: {reason}" for (name, reason), count in run.skips().items()]
    for result in run.results:
        if result.status == "known":
            lines.append(f"{result.backend}: known failure {result.case}: {result.reason}")
        if result.status == "fixed":
            lines.append(f"{result.backend}: {result.case} is a known failure, but passes now")
    for backend in run.backends:
        counts = sum(
            (Counter(r.counts) for r in run.results if r.backend == backend), Counter[str]()
        )
        skips = [
            f"{n} generated cases {k}" for k, n in counts.most_common() if k.startswith("skipped: ")
        ]
        notes = [key for key in counts if key.startswith("note: ")]
        lines += [f"{backend}: {line}" for line in (*listed(skips), *listed(notes))]
    return [printable(line) for line in (*lines, *run.notes)]


def facts(run: Run) -> str:
    return printable(", ".join(f"{name} {value}" for name, value in run.facts.items()))


def verdict(run: Run) -> str:
    totals = run.totals
    line = f"{totals['passed'] + totals['fixed']} passed, {totals['failed']} failed"
    line += f" and {totals['known']} known to fail" if totals["known"] else ""
    line += f", {totals['skipped']} skipped in {run.seconds:.1f} s"
    return f"{line}: nothing was checked, which is a failure" if run.checked_nothing else line
