"""Shadow memory: what each cell holds, who holds each block, and how that came about.

It follows a trace and judges nothing. Its size is that of the pool and the live requests.
"""

from collections import deque
from dataclasses import dataclass, field

from multikv_contract import BadInput, trace

SPOILT, SCRATCH = -1, -2  # in place of a tag: what a failed load left, and a drafter or padding
_STORY = 4

# The group, the prefix's tag, the token's position, its writer, and the next prefix's tag.
Cell = tuple[int, int, int, str, int | None]


@dataclass(slots=True, eq=False)
class Block:
    """`busy` is the last step that uses it. A holder is a request, a group and a column."""

    pool: int
    id: int
    cells: dict[int, Cell] = field(default_factory=dict)
    holders: set[tuple[str, int, int]] = field(default_factory=set)
    story: deque[str] = field(default_factory=lambda: deque(maxlen=_STORY))
    transfers: list["Transfer"] = field(default_factory=list)
    busy: int = 0
    user: str = ""


@dataclass(slots=True)
class Holding:
    """One request's table in one group. It has read all that it sees before token `checked`.

    `changed` are columns that it must read again, and `former` the blocks that it has released.
    """

    blocks: dict[int, Block] = field(default_factory=dict)
    former: dict[int, Block] = field(default_factory=dict)
    changed: set[int] = field(default_factory=set)
    checked: int = 0


@dataclass(slots=True, eq=False)
class Live:
    """A request. `tags[n]` names its first n tokens and their identity. `hit` is where it began."""

    given: trace.Request
    tables: list[Holding]
    tokens: list[int] = field(default_factory=list)
    tags: list[int] = field(default_factory=list)
    hit: int | None = None
    start: int = 0  # of its last chunk
    length: int = 0
    drafts: int = 0
    step: int = 0
    signature: str = ""  # its name and its identity

    @property
    def name(self) -> str:
        return self.given.request

    def state_prompt(self, given: trace.Request) -> None:
        parts = [f"{key} {value}" for key in ("adapter", "salt") if (value := getattr(given, key))]
        parts += [f"media {media.id} at {media.offset}" for media in given.media]
        self.signature = f"{self.name} ({', '.join(parts)})" if parts else self.name
        self.given, self.tokens, self.tags = given, [], [hash((given.adapter, given.salt))]
        self.write(0, given.tokens)
        for table in self.tables:
            table.checked = 0

    def write(self, start: int, tokens: tuple[int, ...]) -> None:
        """Its tokens from `start` on are these. Later ones stay, if these were known."""
        if tuple(self.tokens[start : start + len(tokens)]) == tokens:
            return
        del self.tokens[start:], self.tags[start + 1 :]
        self.tokens += tokens
        for position, token in enumerate(tokens, start):
            tag = hash((self.tags[-1], token))
            for media in self.given.media:
                if 0 <= position - media.offset < media.length:
                    tag = hash((tag, media.id, position - media.offset))
            self.tags.append(tag)

    def drop_drafts(self, count: int) -> None:
        self.length, self.drafts = self.length - count, 0
        if count:
            known = max(self.length, len(self.given.tokens))
            del self.tokens[known:], self.tags[known + 1 :]


@dataclass(slots=True, eq=False)
class Transfer:
    """A load writes its `cells`, each a block, an offset and a cell, when it ends."""

    request: str
    kind: str
    cells: list[tuple[Block, int, Cell]]

    @property
    def blocks(self) -> list[Block]:
        return list(dict.fromkeys(block for block, _, _ in self.cells))


class Shadow:
    """Steps up to `done` have ended, and up to `steps` begun. `place` says where the trace is."""

    def __init__(self, header: trace.Header) -> None:
        self.header, self.groups = header, header.groups
        self.blocks: dict[tuple[int, int], Block] = {}
        self.requests: dict[str, Live] = {}
        self.transfers: dict[str, Transfer] = {}
        self.reserved = [frozenset(pool.reserved) for pool in header.pools]
        self.held = [0] * len(header.pools)  # blocks that a request or a transfer holds
        self.taken = [0] * len(header.pools)  # how often one that nobody held was taken
        self.touched: dict[Block, None] = {}  # blocks with a new holder, for the judges to clear
        self.released: dict[Block, None] = {}  # since the last count of free blocks
        self.shared = 0  # how often a block that had a holder gained another
        self.evicted: dict[int, None] = {}  # the last tags of blocks that went to other prefixes
        self.steps = self.done = 0
        self.place = ""

    @property
    def now(self) -> str:
        return self.place or f"step {self.steps + 1}"

    def request(self, name: str) -> Live:
        if name not in self.requests:
            raise BadInput(f"{name!r:.60} has no request line, or has ended", "request")
        return self.requests[name]

    def group(self, number: int) -> trace.Group:
        if number >= len(self.groups):
            raise BadInput(f"is {number}, and there are {len(self.groups)} groups", "group")
        return self.groups[number]

    def block(self, pool: int, number: int | None) -> Block | None:
        """None for no block, or a reserved one."""
        if pool >= len(self.reserved):
            raise BadInput(f"is {pool}, and there are {len(self.reserved)} pools", "pool")
        if number is None or number in self.reserved[pool]:
            return None
        if (pool, number) not in self.blocks:
            self.blocks[pool, number] = Block(pool, number)
            self.touched[self.blocks[pool, number]] = None
        return self.blocks[pool, number]

    def set_table(self, live: Live, group: int, blocks: trace.Blocks, first: int | None) -> None:
        """Without `first`, the columns after these blocks are released."""
        pool, table = self.group(group).pool, live.tables[group]
        wanted = dict.fromkeys(table.blocks if first is None else ()) | {
            column: self.block(pool, number) for column, number in enumerate(blocks, first or 0)
        }
        changes = [(c, table.blocks.get(c), b) for c, b in wanted.items()]
        changes = [(column, old, new) for column, old, new in changes if old is not new]
        for column, _, new in changes:  # first, so that a block that only moves stays held
            table.changed.add(column)
            if new is not None:
                if self.hold(new, 1):
                    new.story.append(f"{self.now}: {live.name} took it")
                    self._note_eviction(new, live)
                self.shared += any(name != live.name for name, _, _ in new.holders)
                new.holders.add((live.name, group, column))
                self.touched[new] = None
        for column, old, new in changes:
            table.blocks.pop(column, None)
            if new is not None:
                table.blocks[column] = new
            if old is not None:
                table.former[column] = old
                self._let_go(old, live, group, column)

    def release(self, live: Live) -> None:
        live.drop_drafts(live.drafts)
        live.hit, live.start, live.length, live.step = None, 0, 0, 0
        for group in range(len(self.groups)):
            self.set_table(live, group, (), None)
        live.tables = [Holding() for _ in self.groups]

    def hold(self, block: Block, change: int) -> bool:
        """Call it before a block gains a holder and after it loses one. True if it has no other."""
        if alone := not (block.holders or block.transfers):
            self.held[block.pool] += change
            self.taken[block.pool] += change > 0
        return alone

    def _note_eviction(self, block: Block, live: Live) -> None:
        if block.cells:
            _, tag, position, _, _ = next(reversed(block.cells.values()))
            if live.tags[position + 1 : position + 2] != [tag]:
                if len(self.evicted) > len(self.blocks):
                    self.evicted = dict.fromkeys(list(self.evicted)[len(self.evicted) // 2 :])
                self.evicted[tag] = None

    def _let_go(self, block: Block, live: Live, group: int, column: int) -> None:
        block.holders.discard((live.name, group, column))
        self.hold(block, -1)
        if all(name != live.name for name, _, _ in block.holders):
            kept = self.groups[group]
            is_read = (column + 1) * kept.block_tokens > first_seen(kept, live.start)
            if is_read and kept.keep != "state" and live.step > block.busy:
                block.busy, block.user = live.step, live.name
            flying = f" while step {block.busy} was in flight" * (block.busy > self.done)
            block.story.append(f"{self.now}: {live.name} released it{flying}")
            self.released[block] = None


def first_seen(group: trace.Group, position: int) -> int:
    """The first token that the token at `position` reads in this group.

    >>> [first_seen(trace.Group(keep, 2, 4), 9) for keep in ("window", "chunk", "ring")]
    [6, 8, 5]
    """
    if group.span is None:
        return 0
    if group.keep == "chunk":
        return position // group.span * group.span
    return max(0, position - group.span + (group.keep == "window"))


def following(live: Live, position: int) -> int | None:
    """The tag of the prefix one token longer, where the prompt gives that token."""
    return live.tags[position + 2] if position + 1 < len(live.given.tokens) else None
