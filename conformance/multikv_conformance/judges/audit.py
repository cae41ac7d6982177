"""The audit of a trace: each record goes to shadow memory, and past the checkers.

It sees records and never an engine. A record that makes no sense raises `BadInput`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from multikv_conformance.judges import leaks, reads, writes
from multikv_conformance.judges.reuse import Reuse
from multikv_conformance.judges.story import broken, request_story
from multikv_conformance.trace.shadow import SPOILT, Holding, Live, Shadow, Transfer
from multikv_conformance.verdict.behaviours import kinds_of, on_kind
from multikv_conformance.verdict.finding import Mismatch, Notes
from multikv_contract import BadInput, trace


class Audit:
    """Each op is the method of that name. `notes` counts the behaviours seen."""

    def __init__(self, header: trace.Header, notes: Notes) -> None:
        self.shadow, self._notes, self._seen = Shadow(header), notes, notes.seen
        self._reuse = header.reuse and Reuse(self.shadow, header.reuse)
        self._states = [n for n, group in enumerate(header.groups) if group.keep == "state"]
        self._free: tuple[int, ...] | None = None  # while it is current
        self._alone: str | None = None  # the only holder at the last count, until another comes
        self._doomed: dict[str, Mismatch] = {}  # requests whose results must be dropped
        self._begun: set[str] = set()
        self._count, self._kinds = leaks.FreeCount(self.shadow), kinds_of(header.groups)
        self.forks: set[str] = set()  # requests that begin as a copy, which is no hit
        self.hit_tokens = self.most_used = 0  # in all hits; the most blocks that were not free

    def see(self, record: trace.Record) -> None:
        if not isinstance(record, trace.Idle | trace.Done):
            self._free = None
        getattr(self, f"_on_{record.op}")(record)

    def _saw(self, behaviour: str, times: int = 1) -> None:
        if times:
            for name in (behaviour, *(on_kind(behaviour, kind) for kind in self._kinds)):
                self._seen[name] += times

    def _on_trace(self, header: trace.Header) -> None:
        raise BadInput("comes only at the start of a trace", "op")

    def _on_request(self, request: trace.Request) -> None:
        if request.request not in self.shadow.requests:
            self._seen["requests"] += 1
        elif self._reuse:
            self._reuse.grew(request.request)
        new = Live(request, [Holding() for _ in self.shadow.groups])
        self.shadow.requests.setdefault(request.request, new).state_prompt(request)

    def _on_table(self, table: trace.Table) -> None:
        live = self.shadow.request(table.request)
        self._alone = self._alone if self._alone == live.name else None
        self.shadow.set_table(live, table.group, table.blocks, table.column)

    def _on_step(self, step: trace.Step) -> None:
        """States and rings are read before the step writes anything; pages, after."""
        shadow, self._alone = self.shadow, None
        batch = [(self._begin(chunk), chunk) for chunk in step.chunks]
        leaks.check_holdings(shadow)
        for live, chunk in batch:
            self._doomed.pop(live.name, None)
            with self._reading(live):
                self._read_before(live, chunk)
        for live, chunk in batch:
            self._write(live, chunk)
        for group, slot in step.padding:
            writes.pad(shadow, group, slot)
        for live, chunk in batch:
            with self._reading(live):
                self._read_pages(live, chunk.start, live.length)
            if live.name in self._doomed:
                self._write(live, chunk, spoilt=True)
        self._saw("shared blocks", shadow.shared)
        shadow.shared = 0
        self._seen["steps"] += bool(batch)
        self._seen["padded steps"] += bool(step.padding)
        self._seen["overlapped steps"] += bool(batch) and shadow.steps > shadow.done
        shadow.steps += 1
        if shadow.steps - shadow.done > shadow.header.steps_in_flight - (not self._overlaps):
            self._on_done(trace.Done())

    def _on_done(self, done: trace.Done) -> None:
        if self.shadow.done < self.shadow.steps:
            self.shadow.done += 1
            if self._reuse:
                self._reuse.done(self.shadow.done)

    def _on_rollback(self, rollback: trace.Rollback) -> None:
        live = self.shadow.request(rollback.request)
        if rollback.tokens > live.drafts:
            raise BadInput(f"is {rollback.tokens}, and there are {live.drafts} drafts", "tokens")
        self._saw("rejected drafts", rollback.tokens)
        live.drop_drafts(rollback.tokens)

    def _on_copy(self, copy: trace.Copy) -> None:
        source, target = (self.shadow.block(copy.pool, b) for b in (copy.source, copy.target))
        self._seen["copies"] += 1
        if target is not None:
            self.shadow.taken[copy.pool] += not target.holders
            cells = dict(source.cells) if source else {}
            writes.overwrite(self.shadow, target, cells, f"a copy of block {copy.source}")
            target.busy -= copy.late

    def _on_zero(self, zero: trace.Zero) -> None:
        self._seen["zeroed blocks"] += len(zero.blocks)
        for block in filter(None, (self.shadow.block(zero.pool, b) for b in zero.blocks)):
            writes.overwrite(self.shadow, block, {}, "zeroing")

    def _on_discard(self, zero: trace.Zero) -> None:
        for block in filter(None, (self.shadow.block(zero.pool, b) for b in zero.blocks)):
            writes.replace(self.shadow, block, {}, "a new holder")

    def _on_load(self, load: trace.Load) -> None:
        live = self._transferring(load.request, load.end)
        self._set_hit(live, load.end)  # it adds nothing to the cache that `Reuse` counts on
        self._open(writes.begin_load(self.shadow, live, load))

    def _on_send(self, send: trace.Send) -> None:
        live = self._transferring(send.request, send.end)
        with self._reading(live):
            self._read_pages(live, send.end, send.end)
        self._open(
            Transfer(live.name, "send", list(writes.rows_of(self.shadow, live, 0, send.end)))
        )

    def _on_arrived(self, arrived: trace.Arrived) -> None:
        shadow, failed_at = self.shadow, arrived.failed_at
        if arrived.request not in shadow.transfers:
            raise BadInput(f"{arrived.request!r:.60} has no open transfer", "request")
        transfer = shadow.transfers.pop(arrived.request)
        for block in transfer.blocks:
            block.transfers.remove(transfer)
            shadow.hold(block, -1)
        for block, offset, cell in transfer.cells if transfer.kind == "load" else ():
            spoilt = failed_at is not None and cell[2] >= failed_at
            block.cells[offset] = (cell[0], SPOILT, *cell[2:]) if spoilt else cell
        if failed_at is not None:
            self._seen["failed loads"] += 1
            if transfer.request in shadow.requests:
                shadow.requests[transfer.request].hit = None
            if self._reuse:
                self._reuse.forget()

    def _on_release(self, release: trace.Release) -> None:
        live = self.shadow.request(release.request)
        if release.for_room and self._alone == live.name:
            difference = f"is preempted at {live.length} tokens, though nothing else holds a block"
            raise self._stuck(live, difference)
        self._saw("preemptions")
        self.shadow.release(live)
        if self._reuse:
            self._reuse.forget()

    def _on_end(self, end: trace.End) -> None:
        live, finished = self.shadow.request(end.request), end.reason == "finished"
        if (doom := self._doomed.pop(live.name, None)) and finished:
            raise doom
        self._seen["aborts"] += end.reason == "aborted"
        if self._reuse:
            if end.output is not None:  # a step in flight may have run past its last token
                del live.tokens[len(live.given.tokens) + len(end.output) - 1 :]
            self._reuse.left(live, finished=finished)
        self.shadow.release(live)
        self._begun.discard(live.name)
        del self.shadow.requests[live.name]

    def _on_free(self, free: trace.Free) -> None:
        leaks.check_holdings(self.shadow)
        self._count.check(free.blocks, settled=not self.shadow.header.late_free)
        self.most_used = max(self.most_used, sum(self._count.sizes) - sum(free.blocks))
        self._free, self._alone = free.blocks, leaks.only_holder(self.shadow, free.blocks)
        if self._reuse:
            self._reuse.counted(free.blocks)

    def _on_reset(self, reset: trace.Reset) -> None:
        self._seen["resets"] += 1
        for live in self.shadow.requests.values():
            for table in live.tables:
                table.checked = 0
        for block in self.shadow.blocks.values():
            block.cells = {}
            block.story.append(f"{self.shadow.now}: a reset made it void")
        if self._reuse:
            self._reuse.forget()

    def _on_idle(self, idle: trace.Idle) -> None:
        shadow = self.shadow
        for live in shadow.requests.values():
            free = f", with {list(self._free)} blocks free" if self._free else ""
            difference = (
                f"never ends: the engine stops at {live.length} tokens, for a prompt of"
                f" {len(live.given.tokens)}{free} and {len(shadow.requests)} requests left"
            )
            raise self._stuck(live, difference)
        self.require_all_counted()

    def require_all_counted(self) -> None:
        """The engine has nothing under way, so its last count must have every block not held."""
        if self._free is not None:
            self._count.check(self._free, settled=True)

    def _stuck(self, live: Live, difference: str) -> Mismatch:
        story = [request_story(live, group) for group in range(len(self.shadow.groups))]
        return broken(self.shadow, "progress", f"request {live.name}", difference, story)

    @property
    def _overlaps(self) -> bool:
        return self.shadow.header.steps_in_flight > 1

    def _begin(self, chunk: trace.Chunk) -> Live:
        shadow, start = self.shadow, chunk.start
        live, end = shadow.request(chunk.request), start + len(chunk.tokens)
        self._check_shape(live, chunk)
        for group, blocks in enumerate(chunk.tables):
            shadow.set_table(live, group, blocks, None)
        if start > len(live.tokens):
            difference = f"starts at token {start}, and only {len(live.tokens)} are known"
            raise broken(shadow, "reads", f"request {live.name}", difference)
        if (prompt := live.given.tokens[start:end]) != chunk.tokens[: len(prompt)]:
            difference = f"runs {list(chunk.tokens)} from token {start}, not its prompt"
            raise broken(shadow, "progress", f"request {live.name}", difference)
        if live.hit is None:
            self._check_hit(live, start)
        for table in live.tables:  # after a rewind, rows that it had left behind count again
            table.checked = min(table.checked, start) if start >= live.length - live.drafts else 0
        live.write(start, chunk.tokens)
        live.start, live.length, live.drafts, live.step = start, end, chunk.drafts, shadow.steps + 1
        self._saw("evictions", not shadow.evicted.keys().isdisjoint(live.tags[start + 1 : end + 1]))
        self._seen["lookahead slots"] += chunk.lookahead
        if self._reuse:
            self._reuse.computed(live)
        return live

    def _check_shape(self, live: Live, chunk: trace.Chunk) -> None:
        groups, tokens = len(self.shadow.groups), len(chunk.tokens)
        if live.step > self.shadow.steps:
            raise BadInput(f"{live.name!r:.60} is twice in one step", "chunks")
        if chunk.drafts >= tokens:
            raise BadInput(f"{live.name!r:.60} needs a token that is no draft", "chunks")
        for field, given in (("tables", chunk.tables), ("slots", chunk.slots)):
            if len(given) not in (0, groups):
                raise BadInput(f"has {len(given)} items for {groups} groups", field)
        if any(slots is not None and len(slots) != tokens for slots in chunk.slots):
            raise BadInput(f"needs {tokens} items in each group, one for each token", "slots")
        if sorted(state.group for state in chunk.states) != self._states:
            raise BadInput(f"needs one item for each of the groups {self._states}", "states")

    def _set_hit(self, live: Live, hit: int) -> None:
        live.hit, most = hit, live.given.max_hit
        if most is not None and hit > most:
            difference = f"skips {hit} tokens, and must compute all after its first {most}"
            raise broken(self.shadow, "progress", f"request {live.name}", difference)
        self._begun.add(live.name)

    def _check_hit(self, live: Live, hit: int) -> None:
        subject, first = f"request {live.name}", live.name not in self._begun
        self._set_hit(live, hit)
        self._saw("hits", hit > 0 and live.name not in self.forks)
        self.forks.discard(live.name)
        self.hit_tokens += hit * first
        if self._reuse and (lost := self._reuse.lost(live, hit, first=first)):
            self._seen["lost hits"] += 1
            difference = f"hit: expected at least {lost[0]}, got {hit}"
            if self.shadow.header.reuse and self.shadow.header.reuse.promised:
                raise broken(self.shadow, "reuse", subject, difference, [lost[1]])
            if self._seen["lost hits"] == 1:
                self._notes.warnings.append(f"lost reuse: {subject}, {difference}; {lost[1]}")

    def _read_before(self, live: Live, chunk: trace.Chunk) -> None:
        for state in chunk.states:
            block = self.shadow.block(self.shadow.groups[state.group].pool, state.read)
            if chunk.start:
                reads.read_state(self.shadow, live, state.group, block, chunk.start)
            elif state.reads_first:
                reads.read_zeros(self.shadow, live, state.group, block)
        for number, group in enumerate(self.shadow.groups):
            if group.keep == "ring":
                reads.read_ring(self.shadow, live, number, chunk.start)

    def _read_pages(self, live: Live, start: int, end: int) -> None:
        for number, group in enumerate(self.shadow.groups):
            if group.keep not in ("ring", "state"):
                reads.read_rows(self.shadow, live, number, start, end)

    def _write(self, live: Live, chunk: trace.Chunk, *, spoilt: bool = False) -> None:
        for number, group in enumerate(self.shadow.groups):
            if spoilt:
                live.tables[number].checked = 0
            if group.keep != "state":
                writes.write_tokens(self.shadow, live, number, chunk, spoilt=spoilt)
        for state in chunk.states:
            writes.write_states(self.shadow, live, state, spoilt=spoilt)

    @contextmanager
    def _reading(self, live: Live) -> Iterator[None]:
        try:
            yield
        except reads.SpoiltRead as read:
            self._doomed[live.name] = read.failure

    def _transferring(self, name: str, end: int) -> Live:
        live = self.shadow.request(name)
        if name in self.shadow.transfers:
            raise BadInput(f"{name!r:.60} has an open transfer already", "request")
        if end > len(live.tokens):
            raise BadInput(f"is {end}, and only {len(live.tokens)} tokens are known", "end")
        return live

    def _open(self, transfer: Transfer) -> None:
        self._seen[f"{transfer.kind}s"] += 1
        self.shadow.transfers[transfer.request] = transfer
        for block in transfer.blocks:
            self.shadow.hold(block, 1)
            block.transfers.append(transfer)
