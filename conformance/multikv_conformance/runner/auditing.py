"""Judging a trace, as a scheduler gives it or as a file holds it."""

import io
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from multikv_conformance.judges.audit import Audit
from multikv_conformance.judges.clients import check_end
from multikv_conformance.judges.story import RULES, told
from multikv_conformance.trace.lines import line_of, read_records
from multikv_conformance.trace.play import play
from multikv_conformance.verdict.finding import (
    Finding,
    Mismatch,
    Notes,
    differences,
    field_name,
    mismatch,
)
from multikv_contract import BadInput, Unsupported, Workload, trace
from multikv_contract.formats import to_json

_RECENT = 6
_TOLD = (trace.Step, trace.Load, trace.Send, trace.Arrived, trace.Release, trace.End, trace.Reset)
_KEPT: ContextVar[list[str] | None] = ContextVar("kept", default=None)


@contextmanager
def keeping_traces(lines: list[str] | None) -> Iterator[None]:
    """Each trace that is judged meanwhile is added to `lines`."""
    token = _KEPT.set(lines)
    try:
        yield
    finally:
        _KEPT.reset(token)


class KeptAudit(Audit):
    def __init__(self, header: trace.Header, notes: Notes) -> None:
        super().__init__(header, notes)
        self._lines = _KEPT.get()
        if self._lines is not None:
            self._lines.append(line_of(header))

    def see(self, record: trace.Record) -> None:
        if self._lines is not None:
            self._lines.append(line_of(record))
        super().see(record)


def judge_workload(
    scheduler: trace.Scheduler,
    header: trace.Header,
    workload: Workload,
    notes: Notes,
    twin: trace.Scheduler | None,
    keep: Callable[[trace.Record], None] = lambda _: None,
) -> Audit:
    """The trace must also equal that of `twin`, if there is one. `keep` gets each record."""
    audit, expected = KeptAudit(header, notes), twin and play(twin, workload)
    with _with_departures(scheduler):
        for record in _with_history(play(scheduler, workload)):
            if expected and (wanted := next(expected)) != record:
                path, *values = next(
                    differences(*(to_json(r, defaults=True) for r in (wanted, record)))
                )
                rule = "With the reference's block ids, an allocator gives the reference's trace."
                field = f"{wanted.op}: {field_name(path)}"
                raise mismatch("allocate", audit.shadow.now, field, values[0], values[1], rule)
            if isinstance(record, trace.End):
                check_end(audit.shadow, workload, record)
            audit.see(record)
            keep(record)
    return audit


@contextmanager
def _with_departures(scheduler: trace.Scheduler) -> Iterator[None]:
    """Where real code has left its stand-in explains a broken rule, and is a failure by itself."""
    departures: list[str] = getattr(scheduler, "departures", [])
    try:
        yield
    except Mismatch as failure:
        if not departures:
            raise
        finding = failure.finding
        raise Mismatch(replace(finding, changes=(departures[0], *finding.changes))) from None
    except Exception:
        if not departures:
            raise
    if departures:
        first, *others = departures[:_RECENT]
        rule = RULES["stand-in"]
        raise Mismatch(Finding("allocate", "stand-in", first, rule, tuple(others), "stand-in"))


def _with_history(records: Iterator[trace.Record]) -> Iterator[trace.Record]:
    """An engine's crash gets a note of what had last happened."""
    recent: deque[tuple[int, trace.Record]] = deque(maxlen=_RECENT)
    steps = 0
    try:
        for record in records:
            if isinstance(record, _TOLD) and (not isinstance(record, trace.Step) or record.chunks):
                recent.append((steps + 1, record))
            steps += isinstance(record, trace.Step)
            yield record
    except Exception as error:
        for step, record in recent:
            error.add_note(f"step {step}: {told(record)}")
        raise


def judge_file(file: io.BufferedReader, name: str) -> Notes:
    """A file may hold several traces, one after another."""
    notes, audit, number = Notes(), None, 0
    last: trace.Record | None = trace.Idle()
    for number, record in read_records(file, name):
        try:
            if isinstance(record, trace.Header):
                _note_if_cut(notes, last, number - 1)
                audit = Audit(record, notes)
            elif audit is not None and record is not None:
                audit.see(record)
            elif record is not None:
                raise BadInput(f"is {record.op!r}, and a trace begins with its header", "op")
        except BadInput as error:
            raise error.in_file(f"{name}:{number}") from None
        except Mismatch as failure:
            subject = f"line {number} · {failure.finding.subject}"
            raise Mismatch(replace(failure.finding, subject=subject)) from None
        last = record
    if not notes.seen["steps"]:
        raise Unsupported("the trace has no step")
    _note_if_cut(notes, last, number)
    return notes


def _note_if_cut(notes: Notes, last: trace.Record | None, line: int) -> None:
    if not isinstance(last, trace.Idle):
        cause = "with no idle line: what never ends, or leaks at the end, was not judged"
        notes.warnings.append(f"cut short at line {line}, {cause}")
