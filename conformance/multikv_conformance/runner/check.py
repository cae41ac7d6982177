"""A check: something to run on a candidate, under the name that reports give it."""

import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_conformance.cases.shrink import FailureOf, is_small, shrink
from multikv_conformance.files import case_text, write_atomically
from multikv_conformance.machine import naming_missing_packages
from multikv_conformance.runner.auditing import keeping_traces
from multikv_conformance.runner.device import guarding_device, is_broken
from multikv_conformance.runner.planned import Judge
from multikv_conformance.runner.sequences import judge_sequences
from multikv_conformance.runner.trial import Trial
from multikv_conformance.runner.watch import keep_printed
from multikv_conformance.verdict.finding import AnyCase, Mismatch, Notes
from multikv_conformance.verdict.results import Result
from multikv_contract import BadInput, Level, Unsupported
from multikv_contract.sequences import SequenceCase


@dataclass(frozen=True)
class Check:
    """`run` raises `Mismatch` or `Unsupported`. `order` is its place in the whole run."""

    candidate: Candidate
    row: str
    level: Level
    name: str
    run: Callable[[], Notes | None]
    order: int = 0
    needs: tuple[Level, ...] = ()

    @property
    def case(self) -> str:
        return f"{self.row}/{self.level}/{self.name}"

    @property
    def blank(self) -> Result:
        """Its result, before it has run."""
        name, arguments = self.candidate.name, self.candidate.arguments
        blank = Result(name, arguments, self.row, self.level, self.name)
        return replace(blank, order=self.order, needs=self.needs)

    def result(
        self, judge: Judge, *, shrinks: bool = True, lines: list[str] | None = None
    ) -> Result:
        """Runs it, and makes a failure small. Its traces are added to `lines`."""

        def run() -> Notes | None:
            try:
                with self._guarded(), keeping_traces(lines), naming_missing_packages():
                    return self.run()
            except Mismatch as failure:
                if not shrinks or failure.case is None or self._is_kept_whole(failure.case):
                    raise
                keep_printed()
                smallest = failure
                with suppress(ProtocolError), ExitStack() as stack:  # in a hello or an exit
                    smallest = shrink(failure, self._replayer(judge, stack))
                raise smallest from None

        return self.blank.of(run)

    def _is_kept_whole(self, case: AnyCase) -> bool:
        """A model needs all its caches, and a small named topology reads best as it is."""
        if is_broken(self.candidate):
            return True
        if isinstance(case, SequenceCase):
            return False
        is_named = self.row != "generated" and not case.events and case.workload is None
        return self.level == "forward" or (is_named and is_small(case))

    def _guarded(self) -> AbstractContextManager[None]:
        return guarding_device(self.candidate, self.level, self.case)

    def _replayer(self, judge: Judge, stack: ExitStack) -> FailureOf:
        """An engine that a case has stopped is started again for the next."""
        candidate = self.candidate

        def failure_of(case: AnyCase, level: Level) -> Mismatch | None:
            nonlocal candidate
            if candidate.stopped:
                candidate = stack.enter_context(closing(load_candidate(candidate.arguments)))
            try:
                with suppress(Unsupported), self._guarded():
                    if isinstance(case, SequenceCase):
                        judge_sequences(case, candidate, Notes())
                    elif found := Trial(case, candidate, judge).failure_of(case, level):
                        raise found
            except Mismatch as failure:
                return None if is_broken(candidate) else failure
            return None

        return failure_of


def saved(result: Result, path: Path) -> Result:
    """A failure's reproducer goes into a golden file. If it cannot, the failure says so."""
    if result.reproducer is None or result.finding is None:
        return result
    try:
        write_atomically(path, case_text(result.reproducer))
    except BadInput as error:
        log = (*result.finding.log, f"its reproducer is not saved: {error}")
        again = shlex.join(["multikv", "check", *result.arguments, "--case", result.case])
        finding = replace(result.finding, log=log)
        return replace(result, finding=finding, reproducer=None, again=again)
    return result.replayed_by(str(path))
