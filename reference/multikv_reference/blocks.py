"""One pool's blocks: which are free, which are filed, and which is taken next."""

from dataclasses import dataclass, field
from typing import TypeAlias

from multikv_contract import PoolFull

Key: TypeAlias = tuple[int, tuple[int, ...]]  # a group, and a prefix of tokens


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
    holds: list[int] = field(default_factory=list)  # a block, once for each request holding it
    released: list[int] = field(default_factory=list)  # free and once used, the oldest first
    filed: dict[int, Key] = field(default_factory=dict)

    def copy(self) -> "Pool":
        return Pool(self.num_blocks, list(self.holds), list(self.released), dict(self.filed))

    def num_free(self) -> int:
        return self.num_blocks - 1 - len(set(self.holds))

    def take(self) -> int:
        """The newest unfiled block; or else one never used; or else the oldest filed block."""
        if self.num_free() == 0:
            raise PoolFull(f"all {self.num_blocks - 1} blocks of the pool are held")
        unfiled = [block for block in self.released if block not in self.filed]
        never_used = 1 + len(set(self.holds)) + len(self.released)
        if unfiled:
            block = unfiled[-1]
        elif never_used < self.num_blocks:
            block = never_used
        else:
            block = self.released[0]
            del self.filed[block]
        self.hold(block)
        return block

    def hold(self, block: int) -> None:
        if block in self.released:
            self.released.remove(block)
        self.holds.append(block)

    def release(self, block: int) -> None:
        self.holds.remove(block)
        if block not in self.holds:
            self.released.append(block)

    def is_private(self, block: int) -> bool:
        """Only such a block may be written."""
        return self.holds.count(block) == 1 and block not in self.filed

    def file(self, block: int, key: Key) -> None:
        if self.find(key) is None:
            self.filed[block] = key

    def find(self, key: Key) -> int | None:
        for block, its_key in self.filed.items():
            if its_key == key:
                return block
        return None
