"""The words of a report, whatever its format."""

from collections import Counter

from multikv_conformance.verdict.behaviours import BEHAVIOURS, OF_SEQUENCES
from multikv_conformance.verdict.ratios import percent, ratios
from multikv_conformance.verdict.results import Result, Run, Status
from multikv_conformance.verdict.serving import shares
from multikv_conformance.verdict.standing import Standing, verdict
from multikv_conformance.verdict.words import listed, printable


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


def logged(result: Result) -> str:
    """One check, as it ends."""
    line = printable(f"{result.status} in {result.seconds:.1f} s: {result.backend} {result.case}")
    return f"{line}\n{failure(result)}" if result.status == "failed" else line


def heading(standing: Standing) -> list[str]:
    """Why a backend's verdict is not simply `passed`."""
    lines = [f"inconclusive: {doubt}" for doubt in standing.doubts]
    lines += [gap if gap.startswith("warning: ") else f"gap: {gap}" for gap in standing.gaps]
    return [printable(line) for line in lines]


def remarks(run: Run, standing: Standing) -> list[str]:
    """What the verdict rests on, and what does not change it."""
    notes, lines = standing.notes, []
    names = (*BEHAVIOURS, *OF_SEQUENCES)
    if seen := [f"{notes.seen[name]:,} {name}" for name in names if notes.seen[name]]:
        lines.append(f"seen: {', '.join(seen)}")
    if worst := [f"{measure} {percent(each[0][0])}" for measure, each in ratios(notes).items()]:
        lines.append(f"against the reference, at worst: {', '.join(worst)}")
    lines += [line for s in run.scopes if s.backend == standing.backend for line in s.remarks]
    lines += shares(notes)
    if standing.lacks:
        lines.append(f"lacks: {'; '.join(standing.lacks)}")
    fixed = [r.case for r in run.results if (r.backend, r.status) == (standing.backend, "fixed")]
    lines += standing.skips
    lines += listed([f"{case} is a known failure, but passes now" for case in fixed])
    lines += listed([f"note: {change}" for change in dict.fromkeys(notes.departures)])
    return [printable(line) for line in lines]


def facts(run: Run) -> list[str]:
    versions = ", ".join(f"{name} {value}" for name, value in run.facts.items())
    return [printable(line) for line in (*run.notes, versions) if line]


def summary(run: Run) -> str:
    """The verdict and the totals."""
    totals, word = run.totals, verdict(run)
    line = f"{word}: {totals['passed'] + totals['fixed']} passed, {totals['failed']} failed"
    line += f" and {totals['known']} known to fail" if totals["known"] else ""
    line += f", {totals['skipped']} skipped in {run.seconds:.1f} s"
    return line + "; --strict allows no gap" * (run.strict and word == "passed, with gaps")
