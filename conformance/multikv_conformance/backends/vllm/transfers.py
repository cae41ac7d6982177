"""The worker's half of the stand-in connector: it begins loads, and says when transfers end."""

from typing import Any

from multikv_conformance.backends.vllm.worker import Worker
from multikv_contract import Tick, trace


class Transfers:
    """`_open` has, for each load, where it would fail and the blocks from there on."""

    def __init__(self, vllm: Any, connector: Any, header: trace.Header, worker: Worker) -> None:
        self._vllm, self._connector, self._worker = vllm, connector, worker
        connector.running = worker.rows
        self._open: dict[str, tuple[int, set[int]] | None] = {}
        self._report = vllm.KVConnectorOutput(finished_sending=set(), finished_recving=set())
        first = header.groups[0]  # vLLM takes failed blocks only from a model with one group
        self._size = first.block_tokens if len(header.groups) == 1 and first.keep == "all" else 0

    def send(self, name: str, end: int) -> list[trace.Record]:
        """For a request that has ended. The connector reads the blocks that it was handed."""
        if (tables := self._connector.sends.pop(name, None)) is None:
            return []
        self._open[name] = None
        held = [trace.Table(name, group, tuple(table)) for group, table in enumerate(tables)]
        return [*held, trace.Send(name, end)]

    def begin(self, output: Any, tick: Tick) -> list[trace.Record]:
        """A load fails from its middle block on. One that the step waits for ends at once."""
        lines: list[trace.Record] = []
        for name, (start, end, tables, ordered) in output.kv_connector_metadata.begun.items():
            lines.append(
                trace.Load(name, start, end, self._worker.state_blocks(tables, end), ordered)
            )
            self._open[name] = 0, set()
            if size := self._size:
                middle = (start + end - 1) // 2 // size
                self._open[name] = middle * size, set(tables[0][middle : (end - 1) // size + 1])
            if ordered:
                lines.append(self._end(name, fails=name in tick.fail and size > 0))
                self._report.finished_recving.discard(name)
        return lines

    def poll(self, tick: Tick) -> tuple[list[trace.Record], Any]:
        """The transfers that end now, and the step's `KVConnectorOutput`."""
        ended = [name for name in self._open if name in tick.finish + tick.fail]
        lines: list[trace.Record] = [self._end(name, fails=name in tick.fail) for name in ended]
        report = self._report
        self._report = self._vllm.KVConnectorOutput(finished_sending=set(), finished_recving=set())
        return lines, report

    def _end(self, name: str, *, fails: bool) -> trace.Arrived:
        if (load := self._open.pop(name)) is None:
            self._report.finished_sending.add(name)
            return trace.Arrived(name)
        self._report.finished_recving.add(name)
        if fails:
            self._connector.spent.add(name)
            self._report.invalid_block_ids |= load[1]
            self._report.failed_recving |= set() if self._size else {name}
        return trace.Arrived(name, load[0] if fails else None)
