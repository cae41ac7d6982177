"""Opening a candidate's store for a trial, and accounting for who served its calls."""

from collections.abc import Iterator
from contextlib import contextmanager

from multikv_conformance.judges.dirty import DirtyStore, Opener
from multikv_conformance.judges.whereabouts import located
from multikv_conformance.runner.planned import Planned
from multikv_conformance.verdict.finding import Inapplicable, Mismatch
from multikv_conformance.verdict.serving import note_calls
from multikv_contract import Level, Unsupported
from multikv_models.products import exact_products


@contextmanager
def opened(trial: Planned, level: Level, open_store: Opener | None = None) -> Iterator[DirtyStore]:
    """A failure gains the kernels' names. If the reference served every call, it is a skip."""
    case, backend = trial.case, trial.candidate.backend
    dirty = DirtyStore(backend, case.topology, case.options, trial.plan, backend.traits, open_store)
    try:
        with exact_products():
            yield dirty
    except Mismatch as failure:
        if lines := tuple(dirty.served.servers(failure.finding.subject)):
            named = located(failure, (*lines, *failure.finding.changes))
            named.case = failure.case
            raise named from None
        raise
    calls = dirty.served.calls
    if "store" not in backend.levels or not calls:
        return
    if not any(service.own for service in calls):
        if reasons := [service.words for service in calls if service.words]:
            raise Unsupported(f"the reference served every call: {reasons[0]}")
        raise Inapplicable("none of the store's own operations takes part")
    note_calls(trial.notes, level, calls)
