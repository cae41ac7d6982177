"""A pool of blocks. No operation, and none of its memory, depends on the blocks never used."""

from collections import OrderedDict


class Pool:
    """Who holds each block, which blocks are filed, and the order in which free ones are taken.

    `holders` and `keys` are by block id. They reach as far as the last block ever taken.
    """

    def __init__(self, num_blocks: int) -> None:
        self.holders = [0]
        self.keys: list[bytes | None] = [None]
        self.filed: dict[bytes, int] = {}
        self._num_blocks = num_blocks
        self._unfiled: list[int] = []
        self._evictable: OrderedDict[int, bytes] = OrderedDict()

    @property
    def num_free(self) -> int:
        return len(self._unfiled) + self._num_blocks - len(self.holders) + len(self._evictable)

    def take(self) -> int:
        """The next free block, of which there must be one."""
        if self._unfiled:
            block = self._unfiled.pop()
        elif len(self.holders) < self._num_blocks:
            block = len(self.holders)
            self.holders.append(0)
            self.keys.append(None)
        else:
            block, key = self._evictable.popitem(last=False)
            del self.filed[key]
            self.keys[block] = None
        self.holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        """Adds a holder to a block that is held or filed."""
        if not self.holders[block]:
            del self._evictable[block]
        self.holders[block] += 1

    def release(self, block: int) -> None:
        self.holders[block] = left = self.holders[block] - 1
        if left:
            return
        key = self.keys[block]
        if key is None:
            self._unfiled.append(block)
        else:
            self._evictable[block] = key

    def file(self, block: int, key: bytes) -> None:
        """Files a held block, unless another has the key."""
        if self.filed.setdefault(key, block) == block:
            self.keys[block] = key

    def is_private(self, block: int) -> bool:
        """Whether its holder may write to it."""
        return self.holders[block] == 1 and self.keys[block] is None
