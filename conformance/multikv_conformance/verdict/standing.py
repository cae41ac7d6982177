"""The verdict on each backend and on a run, and what it rests on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from multikv_conformance.verdict.finding import Notes
from multikv_conformance.verdict.ratios import warnings_of
from multikv_conformance.verdict.results import Result, Run, Scope
from multikv_conformance.verdict.serving import refusals
from multikv_conformance.verdict.words import known_first, listed

Verdict = Literal["passed", "passed, with gaps", "inconclusive", "failed"]
_MOST_REASONS = 20


@dataclass(frozen=True)
class Standing:
    """`doubts` make it inconclusive. `gaps` include the warnings. `skips` are those of no gap."""

    backend: str
    verdict: Verdict
    doubts: list[str]
    gaps: list[str]
    skips: list[str]
    lacks: tuple[str, ...]
    notes: Notes


def standings(run: Run) -> list[Standing]:
    """Each backend stands alone, so that one's passes hide nothing of another's."""
    scopes = {scope.backend: scope for scope in run.scopes}
    return [
        _standing(scopes.get(name, Scope(name)), [r for r in run.results if r.backend == name])
        for name in run.backends
    ]


def verdict(run: Run) -> Verdict:
    """The worst of its backends'."""
    words: list[Verdict] = [each.verdict for each in standings(run)] or ["inconclusive"]
    return max(words, key=get_args(Verdict).index)


def exit_status(run: Run) -> int:
    return 0 if holds(verdict(run), run.strict) else 1


def holds(word: Verdict, strict: bool) -> bool:
    return word == "passed" or (word == "passed, with gaps" and not strict)


def _standing(scope: Scope, results: list[Result]) -> Standing:
    notes = Notes()
    for result in results:
        notes.add(result.notes)
    skipped = [result for result in results if result.status == "skipped"]
    gaps = [
        *scope.gaps,
        *(f"warning: {warning}" for warning in warnings_of(notes)),
        *_known(results),
    ]
    word: Verdict = "failed"
    if any(result.status == "failed" for result in results):  # it is why the rest went unseen
        doubts, skips = list(scope.doubts), _skips(skipped, notes.skipped)
    else:
        doubts = [*scope.doubts, *_doubts(scope, results, notes)]
        gaps += _unseen([name for name in scope.due if not notes.seen[name]])
        gaps += _skips([result for result in skipped if not result.excused], notes.skipped)
        gaps += refusals(notes)
        skips = _skips([result for result in skipped if result.excused], Counter())
        word = "inconclusive" if doubts else "passed, with gaps" if gaps else "passed"
    return Standing(scope.backend, word, doubts, gaps, skips, scope.lacks, notes)


def _doubts(scope: Scope, results: list[Result], notes: Notes) -> Iterator[str]:
    passed = [result for result in results if result.status in ("passed", "fixed")]
    judged = [result for result in results if result.status != "skipped"]
    if not passed and (results or not scope.doubts):
        yield "no check passed" if judged else "nothing was checked"
        return
    named = [result for result in results if result.row in scope.miniatures]
    for level in scope.levels:
        statuses = {result.status for result in named if result.level == level}
        if all(result.level != level for result in judged):
            yield f"none of its answers was judged at the level {level}"
        elif statuses == {"skipped"} and level in ("plan", "index", "allocate"):
            yield f"no miniature ran at the level {level}"
    if named and all(result.row not in scope.miniatures for result in passed):
        yield "no miniature passed"
    if unseen := [name for name in scope.declared if not notes.seen[name]]:
        yield f"it declares what was never seen: {', '.join(unseen)}"


def _unseen(names: list[str]) -> Iterator[str]:
    """
    >>> list(_unseen(["hits with rings", "hits with states", "loads"]))
    ['not seen: hits with rings or states; loads']
    """
    kinds: dict[str, list[str]] = {}
    for behaviour, _, kind in (name.partition(" with ") for name in names):
        kinds.setdefault(behaviour, []).append(kind)
    parts = [f"{name} with {' or '.join(on)}".removesuffix(" with ") for name, on in kinds.items()]
    if parts:
        yield f"not seen: {'; '.join(parts)}"


def _known(results: list[Result]) -> list[str]:
    cases: dict[str, list[str]] = {}
    for result in results:
        if result.status == "known":
            cases.setdefault(result.reason, []).append(result.case)
    lines = [f"known failure {' '.join(listed(names, 1))}: {why}" for why, names in cases.items()]
    return listed(lines, _MOST_REASONS)


def _skips(checks: list[Result], cases: Counter[str]) -> list[str]:
    """Each reason once, with the checks that it skipped, and the cases within other checks."""
    whole, lines = Counter(result.reason for result in checks), []
    for reason, _ in (whole + cases).most_common():
        counts = {"check": whole[reason], "case": cases[reason]}
        parts = [f"{count:,} {unit}{'s' * (count > 1)}" for unit, count in counts.items() if count]
        lines.append(f"{' and '.join(parts)} skipped: {reason}")
    return known_first(lines, _MOST_REASONS)
