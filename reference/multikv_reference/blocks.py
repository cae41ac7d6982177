"""One pool's blocks: which are free, which are filed, and which is taken next."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from multikv_contract import PoolFull

Key: TypeAlias = tuple[int, Hashable]  # a group, and what stands for a prefix of tokens


@dataclass
class Pool:
    """
    >>> pool = Pool(num_blocks=4)
    >>> first, second = pool.take(), pool.take()
    >>> pool.file(first, (0, (7, 8)))
    >>> pool.release(first); pool.release(second)
    >>> pool.take(), pool.take(), pool.take()
    (2, 3, 1)
    """

    num_blocks: int
    holds: dict[int, int] = field(default_factory=dict)  # each held block, and by how many
    released: dict[int, None] = field(default_factory=dict)  # free and once used, the oldest first
    unfiled: dict[int, None] = field(default_factory=dict)  # those of them that are not filed
    filed: dict[int, Key] = field(default_factory=dict)
    by_key: dict[Key, int] = field(default_factory=dict)  # `filed`, the other way round

    def copy(self) -> "Pool":
        return replace(
            self,
            holds=self.holds.copy(),
            released=self.released.copy(),
            unfiled=self.unfiled.copy(),
            filed=self.filed.copy(),
            by_key=self.by_key.copy(),
        )

    def num_free(self) -> int:
        return self.num_blocks - 1 - len(self.holds)

    def take(self) -> int:
        """The newest unfiled block; or else one never used; or else the oldest filed block."""
        if self.num_free() == 0:
            raise PoolFull(f"all {self.num_blocks - 1} blocks of the pool are held")
        never_used = 1 + len(self.holds) + len(self.released)
        if self.unfiled:
            block, _ = self.unfiled.popitem()
        elif never_used < self.num_blocks:
            block = never_used
        else:
            block = next(iter(self.released))
            self.evict(block)
        self.hold(block)
        return block

    def hold(self, block: int) -> None:
        self.released.pop(block, None)
        self.unfiled.pop(block, None)
        self.holds[block] = self.holds.get(block, 0) + 1

    def release(self, block: int) -> None:
        self.holds[block] -= 1
        if self.holds[block] == 0:
            del self.holds[block]
            self.released[block] = None
            if block not in self.filed:
                self.unfiled[block] = None

    def is_private(self, block: int) -> bool:
        """Only such a block may be written."""
        return self.holds.get(block) == 1 and block not in self.filed

    def file(self, block: int, key: Key) -> None:
        """A key keeps its first block, and a block has one key."""
        if self.find(key) is None:
            self.evict(block)
            self.unfiled.pop(block, None)
            self.filed[block], self.by_key[key] = key, block

    def evict(self, block: int) -> None:
        if block in self.filed:
            del self.by_key[self.filed.pop(block)]

    def find(self, key: Key) -> int | None:
        return self.by_key.get(key)
