"""The lines under a store's failure: the request's hit, its block table, and the block read."""

from collections.abc import Iterable
from dataclasses import replace

from multikv_conformance.judges.allocate import Stepped
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Plan

_MOST_COLUMNS = 24
_MOST_REQUESTS = 4


class Whereabouts:
    """Where a step's requests keep a cache. A subject that is no cache has no table."""

    def __init__(self, plan: Plan, stepped: Stepped) -> None:
        self._plan, self._stepped, self._step = plan, stepped, stepped.step
        self._homes = {name: n for n, group in enumerate(plan.groups) for name in group.caches}

    def of_chunk(self, cache: str, chunk: int) -> list[str]:
        name, hit = self._stepped.chunks[chunk].request, self._stepped.histories[chunk].hit
        start, end = self._step.starts[chunk], self._step.ends[chunk]
        request = f"{name}: hit {hit}, tokens {start} to {end - 1} in this step"
        if cache not in self._homes:
            return [request]
        number = self._homes[cache]
        group, table = self._plan.groups[number], self._step.tables[number][chunk].tolist()
        if group.keep not in ("ring", "state"):
            table = table[: -(-end // group.block_tokens)]
        keep = f"{group.keep} {group.span}" if group.span else group.keep
        home = f"group {number} ({keep}, blocks of {group.block_tokens})"
        copies = [
            f"this step copied block {copy.source} to block {copy.target}"
            for copy in self._step.copies
            if copy.group.value == number and copy.target in table
        ]
        return [f"{request}, table {_abridged(table)} in {home}", *copies]

    def of_token(self, cache: str, token: int) -> list[str]:
        """`token` counts among the step's."""
        for chunk, (start, end) in enumerate(zip(self._step.starts, self._step.ends, strict=True)):
            if token < end - start:
                name = self._stepped.chunks[chunk].request
                return [f"that is token {start + token} of {name}", *self.of_chunk(cache, chunk)]
            token -= end - start
        return []

    def of_step(self, cache: str) -> list[str]:
        chunks = range(min(len(self._stepped.chunks), _MOST_REQUESTS))
        return [line for chunk in chunks for line in self.of_chunk(cache, chunk)]

    def block(self, cache: str, chunk: int, position: int) -> int:
        """The block in which the request finds the token at `position`, or its state."""
        number = self._homes[cache]
        group = self._plan.groups[number]
        column = 0 if group.keep in ("ring", "state") else position // group.block_tokens
        return int(self._step.tables[number][chunk, column])


def located(failure: Mismatch, lines: Iterable[str]) -> Mismatch:
    return Mismatch(replace(failure.finding, changes=tuple(lines)))


def _abridged(table: list[int]) -> str:
    if len(table) <= _MOST_COLUMNS:
        return str(table)
    first, last = str(table[: _MOST_COLUMNS // 2]), str(table[-_MOST_COLUMNS // 2 :])
    return f"{first[:-1]}, {len(table) - _MOST_COLUMNS} more, {last[1:]}"
