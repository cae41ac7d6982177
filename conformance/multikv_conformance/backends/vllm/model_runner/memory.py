"""The KV cache's bytes, tagged so that whatever a call does to them can be read off afterwards.

Each *word* of 16 bits holds its own number. What the layers have stored there is kept beside it, in
`content`, and moves as the tags did.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from multikv_conformance.verdict.finding import Inapplicable

Words = NDArray[np.int64]
_MOST_WORDS = 2**16 - 1


@dataclass
class Moves:
    """For each word, the one that it came from, or -1 for a zero; and the changed `blocks`."""

    sources: Words
    owners: Words
    blocks: list[int]

    def source(self, words: Words) -> int | None:
        """The block from which the first of these that changed came, or -1 for a zero."""
        moved = [each for each in self.sources[words][self.sources[words] != words] if each > -2]
        return None if not moved else -1 if moved[0] < 0 else int(self.owners[moved[0]])

    def zeroed(self, pages: Words, block: int) -> bool:
        return bool((self.sources[pages[block]] == -1).all())

    def copied(self, pages: Words, source: int, target: int) -> bool:
        return np.array_equal(self.sources[pages[target]], pages[source])


class Memory:
    """`owners` has each word's block, or -1 where it is in no layer's page."""

    def __init__(self, cache: torch.Tensor) -> None:
        storage = cache.untyped_storage()
        if storage.nbytes() > 2 * _MOST_WORDS:
            raise Inapplicable("the pool is too large for each of its words to have a tag")
        self._words = torch.empty(0, dtype=torch.uint16).set_(storage).numpy()
        self._numbers = np.arange(len(self._words))
        self._tags = (self._numbers + 1).astype(np.uint16)
        self._words[:] = self._tags
        self.content = np.zeros_like(self._numbers)
        self.owners = np.full_like(self._numbers, -1)

    def words_of(self, view: torch.Tensor) -> Words:
        """In the view's shape, with one more dimension for the words of an element."""
        size = view.element_size()
        if size == 1:
            return self.words_of(view.view(torch.int16))
        numbers, count = torch.from_numpy(self._numbers), size // 2
        strides = [stride * count for stride in view.stride()]
        offset = int(view.storage_offset()) * count
        return numbers.as_strided((*view.shape, count), (*strides, 1), offset).numpy()

    def claim(self, pages: Iterable[Words]) -> int | None:
        """The pages of one group, by block. Returns a block with a word that has another use."""
        whole = np.concatenate([page.reshape(len(page), -1) for page in pages], axis=1)
        blocks = np.arange(len(whole))[:, None]
        clashes = (self.owners[whole] >= 0) & (self.owners[whole] != blocks)
        clashes |= np.bincount(whole.ravel())[whole] > 1
        self.owners[whole] = blocks
        return int(clashes.nonzero()[0][0]) if clashes.any() else None

    def moves(self) -> Moves | None:
        """What has happened since the last call, if anything."""
        changed = self._words != self._tags
        if not changed.any():
            return None
        sources = self._words.astype(np.int64) - 1
        sources[sources >= len(sources)] = -2  # it came from outside the cache
        self._words[:] = self._tags
        self.content = np.where(sources < 0, sources + 1, self.content[sources])
        return Moves(sources, self.owners, sorted(set(self.owners[changed].tolist()) - {-1}))
