"""One generated case, judged while its events are made up."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from multikv_conformance.cases.features import FeatureCount
from multikv_conformance.cases.traffic import Traffic
from multikv_conformance.judges.allocate import Parted
from multikv_conformance.judges.finding import Mismatch
from multikv_conformance.judges.measures import requests_that_fit
from multikv_conformance.judges.trial import Trial, prescribes_overlap
from multikv_contract import Event, Level, Unsupported


class Life:
    MOVES = ("step", "admit", "fork", "preempt", "resume", "free", "misuse")

    def __init__(self, trial: Trial, level: Level, counts: Counter[str]) -> None:
        case, self._trial, self._level, self._counts = trial.case, trial, level, counts
        if prescribes_overlap(case):
            raise Unsupported("the policy's own rule overlaps these pages")
        self._reads = None
        with trial.judging(level):
            self._lockstep = trial.lockstep()
            if level == "store":
                from multikv_conformance.judges.store import TaggedReads

                backend = trial.candidate.backend
                self._reads = TaggedReads(backend, case.topology, case.options, trial.plan)
        self._features = FeatureCount(trial.plan, self._lockstep.model, counts)
        self._events: list[Event] = []
        self.traffic = Traffic(case.options, self._lockstep.reference.requests)

    def live(self, events: Iterator[Event]) -> None:
        try:
            with self._trial.judging(self._level):
                for event in events:
                    self._apply(event)
        except Mismatch as failure:
            failure.case = replace(self._trial.case, events=tuple(self._events))
            raise

    def ending(self) -> Iterator[Event]:
        """All blocks return, and then serve as many whole requests as really fit."""
        yield from self.traffic.fill(0 if self._reads else requests_that_fit(self._trial.plan))

    def _apply(self, event: Event) -> None:
        self._events.append(event)
        try:
            for stepped in self._lockstep.apply(event):
                if self._reads is not None:
                    self._reads.run(stepped)
        except Parted:
            raise Unsupported("the allocator's own choices left the script") from None
        self._counts["cases"] += len(self._events) == 1
        self._features.see(self._lockstep.answers[-1])
