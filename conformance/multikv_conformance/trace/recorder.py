"""An allocator's answers as a trace."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from multikv_conformance.measures import with_late_blocks
from multikv_conformance.trace.driver import Answer, Driver
from multikv_contract import Batch, Fork, Free, Options, Plan, Preempt, Rollback, trace
from multikv_reference import tracing
from multikv_reference.sizes import pool_of


def with_own_choices(header: trace.Header, plan: Plan, options: Options) -> trace.Header:
    """An allocator may reserve blocks that no table shows, and release others a step late.

    Its reuse is measured against the reference's.
    """
    groups = tracing.groups(with_late_blocks(plan, options), options)
    return replace(header, groups=groups, late_free=True, reuse=None)


def _by_pool(counts: list[tuple[int, int]], pick: Callable[[int, int], int]) -> tuple[int, ...]:
    found: dict[int, int] = {}
    for pool, count in counts:
        found[pool] = pick(found.get(pool, count), count)
    return tuple(found[pool] for pool in sorted(found))


class Recorder:
    """A `scheduled` allocator may hold a hit only from the first step on, and restart a ring.

    `fresh` are the last step's (group, block) that hold nothing yet.
    """

    def __init__(
        self, plan: Plan, options: Options, driver: Driver, *, own: bool, scheduled: bool
    ) -> None:
        self._plan, self._driver = plan, driver
        header = trace.Header(pools=tracing.pools(plan), groups=tracing.groups(plan, options))
        header = with_own_choices(header, plan, options) if own else header
        groups = tuple(replace(g, restarts=scheduled and g.keep == "ring") for g in header.groups)
        self.header = replace(header, groups=groups)
        self._homes = [group.pool for group in groups]
        self.tables: tracing.Tables = {}
        self.fresh: list[tuple[int, int]] = []

    def records(self, answer: Answer) -> Iterator[trace.Record]:
        """The driver has recorded the answer."""
        driver = self._driver
        after = {
            name: [driver.allocator.block_table(name, group) for group in driver.groups]
            for name in driver.requests
        }
        if "error" not in answer.outcome:
            if isinstance(answer.event, Batch):  # others may have released what the step takes
                stepped = {chunk.request for chunk in answer.event.chunks}
                yield from self._changed({n: t for n, t in after.items() if n not in stepped})
            yield from self._event(answer)
        yield from self._changed(after)
        self.tables = after
        counts = list(zip(self._homes, answer.outcome["free"], strict=True))
        for agreed in dict.fromkeys(_by_pool(counts, pick) for pick in (min, max)):
            yield trace.Free(agreed)  # twice, if the groups of one pool disagree

    def _changed(self, tables: tracing.Tables) -> Iterator[trace.Table]:
        yield from tracing.changed_tables(self.tables, tables)
        self.tables = self.tables | tables

    def _event(self, answer: Answer) -> Iterator[trace.Record]:
        match event := answer.event:
            case Batch():
                yield from self._step(event, answer)
            case Rollback(name, tokens):
                yield trace.Rollback(name, tokens)
            case Preempt(name):
                del self.tables[name]
                yield trace.Release(name, for_room=False)
            case Free(name):
                yield trace.End(name)
            case _:
                name = event.child if isinstance(event, Fork) else event.request
                yield trace.Request(name, self._driver.requests[name].tokens)

    def _step(self, batch: Batch, answer: Answer) -> Iterator[trace.Record]:
        plan, step, before = self._plan, answer.step, self.tables
        assert step is not None
        during = tracing.step_tables(batch.chunks, step)
        pairs = zip(during.items(), step.starts, strict=True)
        held = {name: now for (name, now), start in pairs if any(before[name]) or not start}
        self.fresh = tracing.fresh_blocks(plan, before, held, step)
        yield from self._changed(during)
        yield from tracing.copies(plan, step)
        for group, block in self.fresh:
            yield trace.Zero((block,), pool_of(plan, group), "discard")
        yield trace.Step(tuple(tracing.traced_chunks(plan, batch.chunks, step, [0] * len(during))))
