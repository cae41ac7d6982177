"""Playing a workload to a scheduler."""

from collections.abc import Iterator
from itertools import count

from multikv_contract import Abort, Submit, Tick, Workload, trace

_PATIENCE = 8  # ticks in which nothing happens, for each step that may be in flight
_TICKS_PER_TOKEN = 3


def play(scheduler: trace.Scheduler, workload: Workload) -> Iterator[trace.Record]:
    """The trace after its header. An engine that stalls or goes in circles is given up on."""
    transfers: dict[str, None] = {}
    live: dict[str, int] = {}  # each request that has not ended, and its tokens in all

    def ticked(tick: Tick) -> list[trace.Record]:
        records = list(scheduler.tick(tick))
        for record in records:
            if isinstance(record, trace.Load | trace.Send):
                transfers[record.request] = None
            elif isinstance(record, trace.Arrived):
                transfers.pop(record.request, None)
            elif isinstance(record, trace.End):
                live.pop(record.request, None)
        return records

    for action in workload.actions:
        if isinstance(action, Submit):
            identity = action.adapter, action.salt, action.media, action.max_hit
            yield trace.Request(action.request, action.prompt, *identity)
            last = action.answers()[-1]
            live[action.request] = len(last.prompt + last.output)
            scheduler.submit(action)
        elif isinstance(action, Abort):
            scheduler.abort(action.request)
        else:
            yield from ticked(action)
    quiet, waited, depth = 0, 0, workload.serving.steps_in_flight
    patience = _PATIENCE * (1 + len(transfers) + len(live))  # each may have a transfer to end
    for number in count():
        finish = tuple(transfers)[: bool(quiet) or number % _PATIENCE == 0]  # the oldest
        records = ticked(Tick(accept=(number % 3, 0, 9), finish=finish))
        yield from records
        busy = any(isinstance(record, trace.Step) and record.chunks for record in records)
        quiet = 0 if busy or finish else quiet + 1
        if quiet >= _PATIENCE * depth and not transfers:
            break
        waited = 0 if any(isinstance(record, trace.End) for record in records) else waited + 1
        if waited > (patience + _TICKS_PER_TOKEN * sum(live.values())) * depth:
            break
    yield trace.Idle()
