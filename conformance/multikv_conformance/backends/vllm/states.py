"""What vLLM's model runner does with one request's state blocks in one group.

With prefix caching a state table has a column for each block of tokens, and the running state
moves along it. Without, it stays in column 0. The columns after it receive the drafts' states.
"""

from multikv_conformance.backends.vllm.engine import Engine
from multikv_conformance.backends.vllm.split import last_boundary

Move = tuple[int, int]  # a block, and the block that it is copied to


class RunningState:
    """The state stands `_accepted` columns after `_column`, one for each accepted draft."""

    def __init__(self, engine: Engine, block_tokens: int, hit: int) -> None:
        self._engine = engine
        self._size = block_tokens if engine.options.prefix_caching else engine.options.max_len
        self._column, self._accepted, self._certain = (hit - 1) // self._size, 0, hit

    def advance(self, table: list[int], end: int) -> list[Move]:
        """Before a pass, the state is copied to the column of the pass's last token."""
        old, self._column = self._column, (end - 1) // self._size
        if old in (-1, self._column):
            return []
        source, self._accepted = table[old + self._accepted], 0
        return [(source, table[self._column])]

    def row(self, table: list[int]) -> list[int]:
        """The held blocks as the contract lists them: first the one that has the state."""
        first = self._column + self._accepted
        return [table[first], *filter(None, table[:first] + table[first + 1 :])] if table else []

    def slots(self, table: list[int], start: int, certain: int, end: int) -> list[int]:
        """Tokens from `certain` on are drafts. A prefill may save a checkpoint on its way."""
        self._certain = certain
        slots = [0] * (certain - 1 - start) + table[self._column :][: 1 + end - certain]
        position = last_boundary(end, self._engine.hit_grid)
        prefill = self._engine.options.prefix_caching and certain == end
        if prefill and self._engine.checkpoint(start, end, position, self._size):
            slots[position - 1 - start] = table[self._column - 1]
        return slots

    def accept(self, table: list[int], drafts: int) -> list[Move]:
        """After a pass, a state that ended a block is copied to that block's column."""
        self._accepted = drafts
        boundary = (self._certain + drafts) // self._size * self._size
        if not self._engine.options.prefix_caching or boundary < self._certain:
            return []
        source, target = self._column + boundary - self._certain, boundary // self._size - 1
        if target == self._column:
            self._accepted = 0
        return [] if source == target else [(table[source], table[target])]
