"""What SGLang's own code does to its pools' memory, seen from the memory itself.

Each row that a step writes gets a number of its own, so a page that changes between steps shows
where its content came from.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from multikv_contract import trace

_POOLS = 8


class Watched:
    """A pool. Each of `buffers` has a row for each slot, and all must be moved together.

    The pages of its `host` buffers, if it has any, are numbered after the device's.
    """

    def __init__(self, number: int, page: int, buffers: Sequence[Any], host: Sequence[Any]) -> None:
        self._number, self._page, self._serial = number, page, count(1)
        self._rows = [buffer[: len(buffer) // page * page].numpy() for buffer in buffers]
        self._host = [buffer.zero_().numpy() for buffer in host]
        self._known = self._content()
        self.blocks = len(self._known)

    def write(self, slots: Sequence[int]) -> None:
        stamps = np.array([self._number + _POOLS * next(self._serial) for _ in slots], np.float32)
        for rows in self._rows:
            rows[slots] = stamps.reshape(-1, *[1] * (rows.ndim - 1))
        self._known.reshape(-1)[slots] = stamps

    def changes(self) -> Iterator[trace.Record]:
        """Since the last call. A page is copied away before it is overwritten."""
        before, now = self._known, self._content()
        if np.array_equal(before, now):
            return
        self._known = now
        sources = {
            int(block): self._source(before, now[block])
            for block in np.flatnonzero((before != now).any(axis=1))
            if block
        }
        spoilt: list[tuple[int, int]] = []
        while sources:
            target = next((b for b in sources if b not in sources.values()), next(iter(sources)))
            source = sources.pop(target)
            if not now[target].any():
                yield trace.Zero((target,), self._number)
            elif source is not None:
                yield trace.Copy(source, target, self._number)
            else:
                offsets = np.flatnonzero(before[target] != now[target]).tolist()
                spoilt += ((self._number, target * self._page + offset) for offset in offsets)
        if spoilt:
            yield trace.Step((), padding=tuple(spoilt))

    def _content(self) -> Any:
        """Each slot's stamp, by page; -1 where its elements differ, or another pool has written."""
        rows = np.hstack([each.reshape(len(each), -1) for each in self._rows])
        if self._host:
            host = np.hstack([each.reshape(len(each) * self._page, -1) for each in self._host])
            rows = np.vstack([rows, host])
        stamps = rows[:, 0]
        is_own = (stamps % _POOLS == self._number) | (stamps == 0)
        is_whole = (rows == stamps[:, None]).all(axis=1)
        return np.where(is_own & is_whole, stamps, -1).reshape(-1, self._page)

    @staticmethod
    def _source(pages: Any, page: Any) -> int | None:
        found = np.flatnonzero((pages == page).all(axis=1))
        return int(found[0]) if len(found) and page.max() > 0 else None
