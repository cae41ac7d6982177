"""An engine's scheduler."""

from multikv_conformance.backends.protocol.connection import Connection
from multikv_conformance.backends.protocol.messages import in_full
from multikv_conformance.trace.lines import RECORD
from multikv_contract import Submit, Tick, trace


class EngineScheduler:
    def __init__(self, connection: Connection, fields: dict[str, object]) -> None:
        self._connection = connection
        self.header = connection.ask("scheduler", fields)["header"].record(trace.Header)

    def submit(self, request: Submit) -> None:
        self._connection.ask("submit", in_full(request))

    def abort(self, request: str) -> None:
        self._connection.ask("abort", {"request": request})

    def tick(self, tick: Tick) -> list[trace.Record]:
        answer = self._connection.ask("tick", in_full(tick))
        return [line.record(RECORD) for line in answer["trace"].items()]
