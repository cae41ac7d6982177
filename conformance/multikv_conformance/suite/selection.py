"""The checks that a run's options select, and what they ask of each backend."""

from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.runner.check import Check
from multikv_conformance.runner.scope import declared_behaviours, declared_scope, due_behaviours
from multikv_conformance.suite.catalogue import catalogue
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.behaviours import BY_CHECKPOINT, on_kind
from multikv_conformance.verdict.results import Scope
from multikv_contract import LEVELS
from multikv_models.checkpoints import CHECKPOINTS
from multikv_models.miniatures import MINIATURES


class Selection:
    """`checks` are those of this shard. The backends take each one after another."""

    def __init__(self, candidates: list[Candidate], settings: Settings) -> None:
        self._candidates, self._settings = candidates, settings
        by_case: dict[str, list[Check]] = {}
        for candidate in candidates:
            for check in catalogue(candidate, settings):
                if any(matches(check.case, glob) for glob in settings.cases or ["*"]):
                    by_case.setdefault(check.case, []).append(check)
        self._cases = sorted(by_case.values(), key=lambda checks: LEVELS.index(checks[0].level))
        number, shards = settings.shard
        checks = [check for checks in self._cases[number - 1 :: shards] for check in checks]
        self.checks = [replace(check, order=order) for order, check in enumerate(checks)]

    def scopes(self) -> list[Scope]:
        settings, names = self._settings, [checks[0].case for checks in self._cases]
        doubts = [f"--case {glob!r} matches no check" for glob in _unmatched(settings.cases, names)]
        every = replace(settings, levels=(), thorough=True)
        names = [
            c.case for each in self._candidates if settings.known for c in catalogue(each, every)
        ]
        gaps = [
            f"--known lists {glob!r}, which matches no check"
            for glob in _unmatched(tuple(settings.known), names)
        ]
        return [self._scope(candidate, doubts, gaps) for candidate in self._candidates]

    def _scope(self, candidate: Candidate, doubts: list[str], gaps: list[str]) -> Scope:
        settings = self._settings
        scope = declared_scope(candidate, settings.levels or LEVELS)
        lacking = [level for level in settings.levels if level not in candidate.levels]
        doubts = [*doubts, *(f"it does not have the level {level}" for level in lacking)]
        scope = replace(scope, doubts=tuple(doubts), gaps=(*scope.gaps, *gaps))
        own = [c for checks in self._cases for c in checks if c.candidate is candidate]
        if settings.shard[1] > 1 or candidate.slow:  # a share may miss a level, or be empty
            others = any(check.candidate is not candidate for check in self.checks)
            scope = replace(scope, optional=others and (candidate.slow or bool(own)))
        if settings.shard[1] > 1:
            return scope
        # multikv adds the forward level to a backend, so it need run only if it is asked for.
        levels = {check.level for check in own} - (
            {"forward"} if candidate.implies_forward else set()
        )
        levels |= set() if candidate.slow else set(settings.levels) - set(lacking)
        rows = dict.fromkeys(
            c.row for c in own if c.row in MINIATURES | CHECKPOINTS or settings.model
        )
        scope = replace(
            scope, levels=tuple(sorted(levels, key=LEVELS.index)), miniatures=tuple(rows)
        )
        if not settings.cases:
            pairs = product(BY_CHECKPOINT, (row for row in rows if row in CHECKPOINTS))
            scope = replace(scope, due=tuple(on_kind(*pair) for pair in pairs))
        if "allocate" not in levels or settings.cases or settings.model or candidate.slow:
            return scope
        due = (*scope.due, *due_behaviours(candidate))
        return replace(scope, due=due, declared=declared_behaviours(candidate))


def _unmatched(globs: tuple[str, ...], cases: list[str]) -> list[str]:
    return [glob for glob in globs if not any(matches(case, glob) for case in cases)]


def matches(case: str, glob: str) -> bool:
    """A glob matches a whole case, or its first parts.

    >>> matches("glm-ring/store/mixed", "glm-*/store"), matches("glm-ring/store/mixed", "glm")
    (True, False)
    """
    return fnmatchcase(case, glob) or fnmatchcase(case, f"{glob}/*")
