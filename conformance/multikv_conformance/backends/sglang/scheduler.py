"""SGLang's own `Scheduler` in its own event loop, between its clients and a model that records.

Nothing here corrects an answer: the trace has what the scheduler holds and asks of its model.
"""

from itertools import cycle, pairwise
from typing import Any, Literal

from sglang.srt.managers import io_struct

from multikv_conformance.backends.sglang.pools import Pools
from multikv_conformance.backends.sglang.requests import WRONG, Client
from multikv_conformance.backends.sglang.server import Server
from multikv_conformance.backends.sglang.settings import Launch
from multikv_conformance.backends.sglang.steps import chunks_of, with_commit
from multikv_conformance.verdict.finding import Inapplicable
from multikv_contract import Submit, Tick, Turn, trace


class SglangScheduler:
    """`real` is SGLang's. When it overlaps, a tick ends with a step in flight."""

    def __init__(self, launch: Launch) -> None:
        self.real, self._launch = Server(launch), launch
        self._width = launch.flags.get("speculative_num_draft_tokens", 1)
        self._pools = Pools(self.real, launch)
        self.header = trace.Header(
            pools=self._pools.sizes(),
            groups=tuple(self._pools.groups),
            steps_in_flight=1 + self.real.overlaps,
            late_free=True,
            reuse=_reuse(launch, self._pools),
        )
        self.real.before_step, self.real.before_result = self._before_step, self._before_result
        self._pools.runner.model.run = self._run
        if drafter := self.real.draft_worker:
            drafter.propose, drafter.verified = self._propose, self._verified
        self._clients: dict[str, Client] = {}  # by key
        self._batch: list[Client] = []
        self._chunks: list[trace.Chunk] = []
        self._trace: list[trace.Record] = []
        self._tick, self._submitted = Tick(), 0

    def submit(self, request: Submit) -> None:
        if "exact_context" in self._launch.settings:
            self._check_length(request)
        self._submitted += 1
        client = Client(request, f"{self._submitted:08}", self._launch)
        self._clients[client.key] = client
        self.real.inbox += client.next_turn()

    def abort(self, request: str) -> None:
        self.real.inbox += [c.abort() for c in self._clients.values() if c.name == request]

    def tick(self, tick: Tick) -> list[trace.Record]:
        self._tick = tick
        if tick.reset and "gentle_reset" in self._launch.settings:
            self.real.inbox.append(io_struct.FlushCacheReqInput())
        elif tick.reset:  # as an update of the weights does
            self.real.inbox += [
                io_struct.PauseGenerationReqInput(mode="retract"),
                io_struct.FlushCacheReqInput(),
                io_struct.ContinueGenerationReqInput(torch_empty_cache=False),
            ]
        self.real.turn()
        self._catch_up()
        lines, self._trace = self._trace, []
        return lines if self._pools.is_unified else [*lines, self._pools.free()]

    def _check_length(self, request: Submit) -> None:
        """Its tokenizer refuses what is over the limits that the scheduler tells it."""
        parts = [Turn(request.prompt, request.output), *request.turns]
        length = sum(len(part.prompt) + len(part.output) for part in parts)
        is_over = length - len(parts[-1].output) > self.real.max_req_input_len
        if is_over or length > self.real.max_req_len:
            raise Inapplicable("SGLang takes no prompt so near the end of its context")

    def _before_step(self, batch: Any) -> None:
        self._deliver()
        self._batch = [self._client(req.rid) for req in batch.reqs]
        for client, req in zip(self._batch, batch.reqs, strict=True):
            if req is not client.req:
                client.retractions = req.retraction_count
            client.req, client.kv = req, req.kv

    def _before_result(self) -> None:
        self._trace.append(trace.Done())

    def _run(self, batch: Any) -> list[int]:
        """The forward pass. After a token that it did not sample, the model samples a wrong one."""
        self._chunks = chunks_of(batch, self._batch, self._pools)
        self._release_retracted()
        for client, chunk in zip(self._batch, self._chunks, strict=True):
            client.length = chunk.start
        self._catch_up(dict(zip(self._batch, batch.req_pool_indices.tolist(), strict=True)))
        if not batch.forward_mode.is_target_verify():
            self._record(self._chunks)
        return [
            client.token(client.length)
            if chunk.tokens[-1] == client.token(client.length - 1)
            else WRONG
            for client, chunk in zip(self._batch, self._chunks, strict=True)
        ]

    def _propose(self, batch: Any) -> tuple[list[list[int]], list[list[int]]]:
        width, proposed, kept = self._width, [], []
        rows = zip(self._batch, batch.seq_lens.tolist(), cycle(self._tick.accept or (0,)))
        for client, start, right in rows:
            true = [client.token(start + step) for step in range(min(right + 2, width + 1))]
            proposed.append((true[:-1] + [WRONG] * width)[:width])
            kept.append(true[1:])
        return proposed, kept

    def _verified(self, counts: list[int]) -> None:
        self._record(with_commit(self._chunks, self._pools))
        for client, chunk, count in zip(self._batch, self._chunks, counts, strict=True):
            client.length = chunk.start + count
            self._trace.append(trace.Rollback(client.name, len(chunk.tokens) - count))

    def _record(self, chunks: list[trace.Chunk]) -> None:
        self._trace.append(trace.Step(tuple(chunks)))
        for client, chunk in zip(self._batch, chunks, strict=True):
            client.length = chunk.start + len(chunk.tokens)
        for group in self._pools.paged:
            self._pools.memory[group].write([s for c in chunks for s in c.slots[group] or () if s])
        for state in (state for chunk in chunks for state in chunk.states):
            self._pools.memory[state.group].write([slot for _, slot in state.saved])

    def _catch_up(self, rows: dict[Client, int] | None = None) -> None:
        """All that the scheduler has done since the last call. Releases come first."""
        self._deliver()
        self._release_retracted()
        taken = []
        for client in (each for each in self._clients.values() if each.kv):
            row = (rows or {}).get(client, client.kv.req_pool_idx)
            for group, table in enumerate(self._pools.tables(client.kv, row, client.length)):
                if table != (old := client.tables.get(group, ())):
                    if gone := set(old) - {None, *table}:
                        kept = tuple(None if block in gone else block for block in old)
                        self._trace.append(trace.Table(client.name, group, kept))
                    taken.append(trace.Table(client.name, group, table))
                    client.tables[group] = table
        self._trace += taken
        self._trace += (line for memory in self._pools.memory for line in memory.changes())

    def _release_retracted(self) -> None:
        for client in self._clients.values():
            if client.req and client.req.retraction_count > client.retractions:
                client.retractions, client.tables = client.req.retraction_count, {}
                self._trace.append(trace.Release(client.name, for_room=False))

    def _deliver(self) -> None:
        outputs, self.real.outbox = self.real.outbox, []
        for output in outputs:
            if isinstance(output, io_struct.FlushCacheReqOutput) and output.success:
                self._release_retracted()
                for client in self._clients.values():  # sessions between their turns
                    self._trace += (trace.Table(client.name, g, ()) for g in client.tables)
                    client.kv, client.tables = None, {}
                self._trace.append(trace.Reset())
            elif isinstance(output, io_struct.AbortReq):
                self._end_turn(output.rid, output.finished_reason or {"type": "abort"})
            elif isinstance(output, io_struct.BatchTokenIDOutput):
                spans = pairwise(output.output_ids_offsets)
                for rid, reason, span in zip(
                    output.rids, output.finished_reasons, spans, strict=True
                ):
                    if not (client := self._client(rid)).aborted:
                        client.output += output.output_ids_flat[slice(*span)]
                    if reason:
                        self._end_turn(rid, reason)

    def _end_turn(self, rid: str, reason: dict[str, Any]) -> None:
        client = self._client(rid)
        if reason["type"] == "abort" and not client.aborted:
            raise RuntimeError(f"SGLang gave up on {client.name}: {reason.get('message')}")
        if client.has_next_turn:
            self.real.inbox += client.next_turn()
            self._trace.append(client.line())
            return
        self.real.inbox += self._clients.pop(client.key).leave()
        end: Literal["aborted", "finished"] = "aborted" if client.aborted else "finished"
        self._trace.append(trace.End(client.name, end, tuple(client.output)))

    def _client(self, rid: str) -> Client:
        key = rid.partition("-")[0]
        if key not in self._clients:
            raise RuntimeError(f"SGLang goes on with {rid}, after it has told its client the end")
        return self._clients[key]


def _reuse(launch: Launch, pools: Pools) -> trace.Reuse | None:
    """Beside windows or states, it keeps them for the end of each prompt."""
    flags, shape = launch.flags, launch.shape
    drops = ("enable_hierarchical_cache", "enable_unified_memory", "mamba_max_states_per_path")
    if flags["disable_radix_cache"] or not shape.full or any(flag in flags for flag in drops):
        return None
    if flags.get("hybrid_cache_checkpoints_level") == 2:  # one state for each path of the tree
        return None
    ahead = int(pools.groups[0].reads_ahead)
    is_tracked = flags.get("mamba_radix_cache_strategy", "no_buffer") != "no_buffer"
    return trace.Reuse(
        unit=(is_tracked and shape.state_chunk) or flags["page_size"],
        keeps=("end",) if shape.span or shape.state_chunk else ("all",),
        ahead=ahead,
        promised=True,
        margin=ahead,
        media=False,
    )
