"""The invariants of an allocator, which hold whatever block ids it picks."""

from collections import Counter

from multikv_conformance.judges.driver import Answer, Driver
from multikv_conformance.judges.finding import Finding, Mismatch, mismatch
from multikv_conformance.judges.ledger import History
from multikv_conformance.judges.measures import pools_of, requests_that_fit, underestimated_groups
from multikv_contract import Admit, Batch, Fork, Group, Options, Outcome, Plan, Resume
from multikv_reference.tables import first_seen

Tables = dict[str, list[list[int]]]  # request, group, column


class Audit:
    """Follows one allocator, and keeps in each block the tags of the tokens written there.

    These are tagged reads without bytes: a tag names a group and a prefix of tokens.
    A `scheduled` allocator may hold a hit's blocks only from the first step on, start a ring empty
    at a hit, and release blocks as it refuses.
    """

    def __init__(
        self, plan: Plan, options: Options, driver: Driver, *, scheduled: bool = False
    ) -> None:
        self._plan, self._options, self._driver = plan, options, driver
        self._pools = pools_of(plan)
        self._pool_of = [number for number, p in enumerate(self._pools) for _ in p.groups]
        self._short = underestimated_groups(plan)
        self._fit = 0 if self._short else requests_that_fit(plan)
        self._tags: dict[tuple[int, int], dict[int, tuple[int, int]]] = {}
        self._tables: Tables = {}
        self._scheduled = scheduled
        self._hits: dict[str, int] = {}  # of a scheduled allocator
        self._subject = ""
        self.fresh: list[tuple[int, int]] = []  # the last step's (group, block) of no content
        self.taken = 0

    def check(self, subject: str, answer: Answer) -> None:
        """Judges an answer, and records it in the driver."""
        self._subject, driver, outcome = subject, self._driver, answer.outcome
        self._check_hit(answer)
        driver.record(answer)
        before = self._tables
        self._tables = {
            name: [driver.allocator.block_table(name, group) for group in driver.groups]
            for name in driver.requests
        }
        if "error" in outcome:
            self._check_refusal(answer, before)
        elif isinstance(answer.event, Batch):
            self._check_step(answer.event, outcome, before)
        self._check_counts(outcome["free"])

    def _broken(self, field: str, expected: object, got: object, rule: str) -> Mismatch:
        return mismatch("allocate", self._subject, field, expected, got, rule)

    def _fault(self, difference: str, rule: str) -> Mismatch:
        return Mismatch(Finding("allocate", self._subject, difference, rule))

    def _check_hit(self, answer: Answer) -> None:
        event, hit = answer.event, answer.outcome.get("hit")
        if isinstance(event, (Admit, Resume)) and "error" not in answer.outcome:
            if isinstance(event, Admit):
                most = len(event.prompt) - 1
            else:
                most = len(self._driver.requests[event.request].tokens)
            most = most if self._options.prefix_caching else 0
            if hit is None or not 0 <= hit <= most:
                rule = "A hit needs prefix caching, and leaves a new prompt a token to compute."
                raise self._broken("hit", f"0 to {most}", hit, rule)
            if self._scheduled:
                self._hits[event.request] = hit

    def _check_refusal(self, answer: Answer, before: Tables) -> None:
        for name, tables in before.items():
            only_released = self._scheduled and all(
                set(now) <= {0, *was} for was, now in zip(tables, self._tables[name], strict=True)
            )
            if self._tables[name] != tables and not only_released:
                rule = "A refusal changes nothing."
                raise self._broken(f"tables of {name}", tables, self._tables[name], rule)
        running = sum(not history.preempted for history in self._driver.requests.values())
        running += isinstance(answer.event, (Admit, Resume, Fork))
        if answer.outcome["error"] == "pool_full" and running <= self._fit:
            difference = f"refused with pool_full at {running} requests, though {self._fit} fit"
            raise self._fault(difference, "As many requests of max_len as really fit must run.")

    def _check_counts(self, free: list[int]) -> None:
        for pool in self._pools:
            owners: dict[int, int] = {}
            for name, tables in self._tables.items():
                for group in pool.groups:
                    self._check_table(name, group, tables[group], owners)
            for group in pool.groups:
                if free[group] != pool.num_blocks - 1 - len(owners):
                    rule = (
                        "Each block but block 0 is held or free: none leaks, none is freed twice."
                    )
                    expected = pool.num_blocks - 1 - len(owners)
                    raise self._broken(f"free blocks of group {group}", expected, free[group], rule)

    def _check_table(self, name: str, group: int, table: list[int], owners: dict[int, int]) -> None:
        held = [block for block in table if block]
        most = self._plan.groups[group].blocks_per_request + (group in self._short)
        if len(held) > most:
            rule = "A request holds at most blocks_per_request: what is behind it is released."
            raise self._broken(
                f"blocks of {name} in group {group}", f"at most {most}", len(held), rule
            )
        if len(set(held)) < len(held):
            difference = f"{name} has a block twice in group {group}: {table}"
            raise self._fault(difference, "Each column has a block of its own.")
        for block in held:
            if not 0 < block < self._pools[self._pool_of[group]].num_blocks:
                raise self._fault(f"{name} holds block {block}", "A block lies within its pool.")
            if owners.setdefault(block, group) != group:
                difference = f"block {block} is held by groups {owners[block]} and {group}"
                raise self._fault(difference, "A block belongs to one group at a time.")

    def _check_step(self, batch: Batch, outcome: Outcome, before: Tables) -> None:
        names = [chunk.request for chunk in batch.chunks]
        histories = [self._driver.requests[name] for name in names]
        starts = [
            len(h.tokens) - len(c.tokens) for h, c in zip(histories, batch.chunks, strict=True)
        ]
        tokens, groups = sum(len(chunk.tokens) for chunk in batch.chunks), len(self._plan.groups)
        shapes = {
            "starts": (starts, outcome["starts"]),
            "table rows": ([len(names)] * groups, [len(table) for table in outcome["tables"]]),
            "slots": ([tokens] * groups, [len(slots) for slots in outcome["slots"]]),
        }
        for field, (expected, got) in shapes.items():
            if expected != got:
                rule = "A step continues each request, with a table row and slots in every group."
                raise self._broken(field, expected, got, rule)
        during = before | {
            name: [t[row] for t in outcome["tables"]] for row, name in enumerate(names)
        }
        self._prepare_blocks(names, during, before, outcome["copies"])
        holders = Counter(
            (self._pool_of[group], block)
            for tables in during.values()
            for group, table in enumerate(tables)
            for block in table
        )
        for number in range(groups):
            slots = iter(outcome["slots"][number])
            for name, history, start in zip(names, histories, starts, strict=True):
                own = [next(slots) for _ in range(start, len(history.tokens))]
                self._run_chunk(name, number, during[name][number], history, own, holders)

    def _prepare_blocks(
        self, names: list[str], during: Tables, before: Tables, copies: list[list[int]]
    ) -> None:
        """Makes the copies, and empties the blocks that were just taken."""
        for group, source, target in copies:
            pool = self._pool_of[group]
            self._tags[pool, target] = dict(self._tags.get((pool, source), {}))
        sources = {source for _, source, _ in copies}
        taken = [
            (group, block)
            for name in names
            for group, table in enumerate(during[name])
            for column, block in enumerate(table)
            if block and not self._was_held(group, before[name][group], column, block)
            if any(before[name]) or not self._is_of_hit(name, group, column, block in sources)
        ]
        self.taken += len(taken)
        targets = {(group, target) for group, _, target in copies}
        self.fresh = [place for place in taken if place not in targets]
        for group, block in self.fresh:
            self._tags.pop((self._pool_of[group], block), None)

    def _was_held(self, number: int, before: list[int], column: int, block: int) -> bool:
        """A page that comes back in another column was released and taken again."""
        if self._plan.groups[number].keep == "state":
            return block in before
        return before[column : column + 1] == [block]

    def _is_of_hit(self, name: str, number: int, column: int, is_copied: bool) -> bool:
        """Whether a block that a request holds from its first step on came with its hit."""
        group, hit = self._plan.groups[number], self._hits.get(name, 0)
        if group.keep == "state":
            return hit > 0 and (column == 0 or is_copied)
        return group.keep != "ring" and column * group.block_tokens < hit

    def _run_chunk(
        self,
        name: str,
        number: int,
        table: list[int],
        history: History,
        slots: list[int],
        holders: Counter[tuple[int, int]],
    ) -> None:
        """A ring or a state is read before the chunk writes; a page, after."""
        group, pool, end = self._plan.groups[number], self._pool_of[number], len(history.tokens)
        start, size = end - len(slots), 1 if group.keep == "state" else group.block_tokens
        if group.keep in ("ring", "state"):
            served = size if group.keep == "state" else size - self._options.draft_tokens
            first = self._hits.get(name, 0) if group.keep == "ring" else 0
            seen = range(max(first, start - served), start)
            self._read(name, number, group, table, history, seen)
        for position, slot in enumerate(slots, start):
            block, offset = divmod(slot, size)
            if slot and (not block or block not in table):
                difference = f"token {position} of {name} is written to block {block}"
                rule = f"A slot lies in a block of the request's table in group {number}, {table}."
                raise self._fault(difference, rule)
            if slot and holders[pool, block] > 1:
                difference = f"token {position} of {name} is written to shared block {block}"
                raise self._fault(difference, "A block is copied before a holder writes to it.")
            if slot:
                tag = number, history.tags[position + 1]
                self._tags.setdefault((pool, block), {})[offset] = tag
        if group.keep not in ("ring", "state"):
            seen = range(first_seen(group.keep, group.span, start), end)
            self._read(name, number, group, table, history, seen)

    def _read(
        self, name: str, number: int, group: Group, table: list[int], history: History, seen: range
    ) -> None:
        size = 1 if group.keep == "state" else group.block_tokens
        for position in seen:
            column = 0 if group.keep in ("ring", "state") else position // size
            block = table[column] if column < len(table) else 0
            tag = self._tags.get((self._pool_of[number], block), {}).get(position % size)
            if tag != (number, history.tags[position + 1]):
                field = f"token {position} of {name} in group {number}, block {block}"
                rule = "Through its table a request reads what its own prefix wrote."
                raise self._broken(field, "its own data", _whose(tag, number, history), rule)


def _whose(tag: tuple[int, int] | None, group: int, history: History) -> str:
    if tag is None:
        return "bytes that were never written"
    if tag[0] != group:
        return f"data of group {tag[0]}"
    if tag[1] in history.tags:
        return f"that of its token {history.tags.index(tag[1]) - 1}"
    return "that of another prefix"
