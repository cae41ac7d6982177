"""vLLM's own `Scheduler` or `AsyncScheduler`, in the loop of its engine core.

Nothing here corrects an answer: the trace has what the scheduler holds and asks of its worker.
"""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal
from unittest.mock import patch

from multikv_conformance.backends.vllm.config import having, media_budget, scheduler_config
from multikv_conformance.backends.vllm.groups import cache_config
from multikv_conformance.backends.vllm.header import vllm_header
from multikv_conformance.backends.vllm.model_runner import real_runner
from multikv_conformance.backends.vllm.requests import vllm_request
from multikv_conformance.backends.vllm.transfers import Transfers
from multikv_conformance.backends.vllm.worker import Worker
from multikv_contract import Options, Plan, Serving, Submit, Tick, Topology, Unsupported, trace

# Limits that vLLM states in an assertion: words of its message, and the reason for the skip.
_LIMITS = {
    "not compatible with chunked local": "vLLM caches no prefix of chunks beside other block sizes",
    "at least one cacheable group": "vLLM caches no prefix of rings alone",
}


@dataclass
class _Client:
    """What a request's client has got so far, and the tables that the trace has for it."""

    given: Submit
    tables: list[list[int]]
    output: list[int] = field(default_factory=list)
    turns: int = 0


class VllmScheduler:
    """`real` is vLLM's. A tick ends with a step in flight, so that an abort can fall within one.

    `departures` say where the real model runner, if it runs, has differed from the stand-in.
    """

    def __init__(
        self, vllm: Any, topology: Topology, plan: Plan, options: Options, serving: Serving
    ) -> None:
        self._vllm, self._settings, self._options = vllm, serving.settings, options
        self._config = config = scheduler_config(vllm, plan, options, serving)
        caches = cache_config(vllm, config, topology, plan, options)
        common, unit = vllm.resolve_kv_cache_block_sizes(caches, config)
        alignment = vllm.resolve_cache_hit_alignment_tokens(caches, config, common, unit)
        for each in (caches, config.cache_config):
            each.hash_block_size, each.cache_hit_alignment_tokens = unit, alignment
        kind = vllm.AsyncScheduler if config.scheduler_config.async_scheduling else vllm.Scheduler
        module = vars(sys.modules[vllm.Scheduler.__module__])
        with _stated_limits(), patch.dict(module, MultiModalBudget=media_budget):
            grammars = vllm.StructuredOutputManager(config)
            self.real = kind(config, caches, grammars, block_size=common, hash_block_size=unit)
        self._hasher = None
        if options.prefix_caching or serving.transfers:
            digest = vllm.get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
            vllm.init_none_hash(digest)
            self._hasher = vllm.get_request_block_hasher(
                unit, digest, config.num_hash_lookahead_tokens
            )
        if connector := self.real.connector:
            connector.keeps, connector.unit = {group.keep for group in plan.groups}, common
            connector.is_even = len({g.block_tokens for g in plan.groups if g.keep == "all"}) < 2
        self.header = vllm_header(config, self.real, plan, options, serving)
        self._worker = Worker(vllm, config, self.header, options)
        self.departures: list[str] = []
        self._runner = real_runner(vllm, self.real, self.header, options, serving, self.departures)
        self._transfers = connector and Transfers(vllm, connector, self.header, self._worker)
        self._submitted: dict[str, Submit] = {}
        self._clients: dict[str, _Client] = {}
        self._queue: deque[tuple[Any, Any]] = deque()
        self._reset: set[str] = set()  # requests that a reset may have preempted
        self._scheduled, self._steps = False, 0
        self._trace: list[trace.Record] = []

    def submit(self, request: Submit) -> None:
        self._submitted[request.request] = request
        self._clients[request.request] = _Client(request, [[] for _ in self.header.groups])
        for turn in range(len(request.turns) + 1 if "queue_turns" in self._settings else 1):
            self._add(request, turn)

    def abort(self, request: str) -> None:
        if request in self._clients:
            self.real.finish_requests([request], self._vllm.RequestStatus.FINISHED_ABORTED)
            if self._transfers and (row := self._worker.rows.get(request)):
                self._trace += self._transfers.send(request, row.length)
            self._end(request, "aborted")

    def tick(self, tick: Tick) -> list[trace.Record]:
        wants_step = getattr(self.real, "should_schedule", self.real.has_requests)
        full = len(self._queue) == self.header.steps_in_flight
        if self._queue and (full or not (self._scheduled and wants_step())):
            self._take_output(*self._queue.popleft())
        if tick.reset:  # vLLM cannot preempt a session that waits, or a request in a transfer
            held = self._transfers or any(client.given.turns for client in self._clients.values())
            if self.real.reset_prefix_cache(not held and "gentle_reset" not in self._settings):
                self._trace.append(trace.Reset())
                self._reset = set(self._clients)
        self._scheduled = wants_step()
        if self._scheduled:
            with _stated_limits():
                output = self.real.schedule(
                    "throttle_prefills" in self._settings and self._steps % 3 > 0
                )
            self._steps += output.total_num_scheduled_tokens > 0
            self._queue.append((output, self._execute(output, tick)))
        else:
            self._report_tables({})
        free = self.real.kv_cache_manager.block_pool.get_num_free_blocks()
        lines, self._trace = [*self._trace, trace.Free((free,))], []
        return lines

    def _add(self, given: Submit, turn: int, **fields: Any) -> None:
        fields |= {"block_hasher": self._hasher, "arrival_time": float(len(self._submitted))}
        part = given.turns[turn - 1] if turn else given
        self.real.add_request(vllm_request(self._vllm, given, part, self._settings, **fields))

    def _execute(self, output: Any, tick: Tick) -> Any:
        """In the model runner's order: zeroing, copies, loads, and then the pass."""
        lines = self._trace
        for name in sorted((output.preempted_req_ids or set()) & self._clients.keys()):
            self._clients[name].tables = [[] for _ in self.header.groups]
            lines.append(trace.Release(name, for_room=name not in self._reset))
        self._reset = set()
        lines += self._worker.update(output, self._submitted)
        loads = self._transfers.begin(output, tick) if self._transfers else []
        done = self._worker.run(output, tick.accept)
        if self._runner:
            done = self._runner.run(output, done, loads)
        self._report_tables(done.tables)
        step = trace.Step(tuple(done.chunks), tuple(done.padding))
        lines += [*done.updates, *loads, *done.before, step, *done.after]
        names = list(done.sampled)
        kind = self._vllm.ModelRunnerOutput
        fields = {"req_ids": names, "req_id_to_index": {name: n for n, name in enumerate(names)}}
        result = kind(sampled_token_ids=list(done.sampled.values()), **having(kind, fields))
        if self._transfers:
            ended, result.kv_connector_output = self._transfers.poll(tick)
            lines += ended
        return result

    def _take_output(self, output: Any, result: Any) -> None:
        self._trace.append(trace.Done())
        for outputs in self.real.update_from_output(output, result).values():
            for each in outputs.outputs:
                self._deliver(each)
        if self._options.draft_tokens and not self._config.scheduler_config.async_scheduling:
            drafts = [[0] * output.num_spec_tokens_to_schedule for _ in result.req_ids]
            self.real.update_draft_token_ids(self._vllm.DraftTokenIds(result.req_ids, drafts))

    def _deliver(self, output: Any) -> None:
        """A session's client sends its next turn, or the update that ends the session."""
        name = output.request_id
        if (client := self._clients.get(name)) is None:
            return
        client.output += output.new_token_ids
        if output.finish_reason is None:
            return
        client.turns += 1
        if output.finish_reason.name in ("ERROR", "ABORT"):
            self._end(name, "failed")
        elif client.turns > len(client.given.turns):
            if client.given.turns:
                self._add(client.given, 0, resumable=False)
            if self._transfers:
                self._trace += self._transfers.send(
                    name, len(client.given.prompt + tuple(client.output)) - 1
                )
            self._end(name, "finished")
        elif "queue_turns" not in self._settings:
            self._add(client.given, client.turns)

    def _end(self, name: str, reason: Literal["finished", "aborted", "failed"]) -> None:
        self._trace.append(trace.End(name, reason, tuple(self._clients.pop(name).output)))

    def _report_tables(self, batch: dict[str, list[list[int]]]) -> None:
        """A request holds what the scheduler says. A pass reaches that through the worker's table.

        Releases come first, as they did in the scheduler.
        """
        taken = []
        for name, client in self._clients.items():
            for group, table in enumerate(self.real.kv_cache_manager.get_block_ids(name)):
                if name in batch and self.header.groups[group].keep != "state":
                    held, known = set(table), batch[name][group]
                    pairs = zip(known, table, strict=False)
                    table = [block if column and block in held else 0 for block, column in pairs]
                if table != (old := client.tables[group]):
                    if gone := set(old) - {0, *table}:
                        kept = tuple(block * (block not in gone) for block in old)
                        self._trace.append(trace.Table(name, group, kept))
                    taken.append(trace.Table(name, group, tuple(table)))
                    client.tables[group] = table
        self._trace += taken


@contextmanager
def _stated_limits() -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        for words, reason in _LIMITS.items():
            if words in str(error):
                raise Unsupported(reason) from None
        raise
