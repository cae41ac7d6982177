"""The words of a report, whatever its format."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from multikv_conformance.verdict.finding import BEHAVIOURS
from multikv_conformance.verdict.words import listed, printable

if TYPE_CHECKING:
    from multikv_conformance.verdict.results import Result, Run, Status


def cell(statuses: Counter[Status]) -> str:
    """
    >>> cell(Counter(passed=3, skipped=1)), cell(Counter(passed=2, failed=1)), cell(Counter())
    ('3 ok, 1 skip', '1 FAIL, 2 ok', '-')
    """
    words: dict[Status, str] = {"failed": "FAIL", "passed": "ok", "skipped": "skip"}
    words |= {"known": "known", "fixed": "fixed"}
    return ", ".join(f"{statuses[s]} {word}" for s, word in words.items() if statuses[s]) or "-"


def failure(result: Result) -> str:
    """The case, the first thing that differs, both values, the rule, and how to run it again."""
    finding = result.finding
    assert finding is not None
    details = [finding.difference, finding.rule, *(f"  {c}" for c in listed(finding.changes))]
    details += [f"  {line}" for line in finding.log]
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
        notes = run.notes_of(backend)
        own = listed(
            [f"{n} cases skipped or cut short: {k}" for k, n in notes.skipped.most_common()]
        )
        own += listed([f"warning: {warning}" for warning in dict.fromkeys(notes.warnings)])
        own += listed([f"note: {change}" for change in dict.fromkeys(notes.departures)])
        seen = [f"{notes.seen[name]:,} {name}" for name in BEHAVIOURS if notes.seen[name]]
        own += [f"seen: {', '.join(seen)}"] if seen else []
        lines += [f"{backend}: {line}" for line in own]
    return [printable(line) for line in (*lines, *run.notes)]


def facts(run: Run) -> str:
    return printable(", ".join(f"{name} {value}" for name, value in run.facts.items()))


def verdict(run: Run) -> str:
    totals = run.totals
    line = f"{totals['passed'] + totals['fixed']} passed, {totals['failed']} failed"
    line += f" and {totals['known']} known to fail" if totals["known"] else ""
    line += f", {totals['skipped']} skipped in {run.seconds:.1f} s"
    return f"{line}: nothing was checked, which is a failure" if run.checked_nothing else line
