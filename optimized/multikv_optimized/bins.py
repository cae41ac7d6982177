"""Bin packing: one bucket's pages into few groups, none wider than a limit."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

Pattern: TypeAlias = list[tuple[int, int]]
"""What one group holds: page sizes, each with its number of caches."""


class Fit(NamedTuple):
    """How a bucket packs: its groups, the widest of them, and the steps it took to find out."""

    groups: int
    widest: int
    work: int


class ExactPacker:
    """The fewest groups, by backtracking. Only for a few pages."""

    def __init__(self, pages: Sequence[int]) -> None:
        self._pages = pages

    def fit(self, limit: int) -> Fit:
        """Its work counts as none: an exact search is never cut short."""
        loads: Counter[int] = Counter()
        for page, home in zip(self._pages, self.homes(limit), strict=True):
            loads[home] += page
        return Fit(len(loads), max(loads.values()), work=0)

    def homes(self, limit: int) -> list[int]:
        """Each page's group. Of all such lists with the fewest groups, the first.

        >>> ExactPacker([2, 2, 3, 3]).homes(5)
        [0, 1, 0, 1]
        """
        groups = 1
        while (homes := _first_packing(self._pages, [limit] * groups)) is None:
            groups += 1
        return homes


def _first_packing(pages: Sequence[int], rooms: list[int]) -> list[int] | None:
    if not pages:
        return []
    smallest = min(pages)
    if sum(pages) > sum(room for room in rooms if room >= smallest):
        return None
    for home, room in enumerate(rooms):
        # Groups with equal room are alike: if the first leads nowhere, so do the others.
        if room >= pages[0] and rooms.index(room) == home:
            rest = _first_packing(pages[1:], [*rooms[:home], room - pages[0], *rooms[home + 1 :]])
            if rest is not None:
                return [home, *rest]
    return None


class GreedyPacker:
    """First fit, largest page first. Equal pages, and equal groups, are handled at once."""

    def __init__(self, pages: Sequence[int]) -> None:
        self._pages = pages
        self._total = sum(pages)
        self._counts = dict(sorted(Counter(pages).items()))

    def fit(self, limit: int) -> Fit:
        if self._total <= limit:
            return Fit(1, self._total, work=1)
        groups = widest = work = 0
        for pattern, repeats in self._patterns(limit):
            groups += repeats
            widest = max(widest, sum([page * count for page, count in pattern]))
            work += 2 + len(pattern)
        return Fit(groups, widest, work)

    def homes(self, limit: int) -> list[int]:
        """Each page's group.

        >>> GreedyPacker([2, 2, 3, 3, 4]).homes(5)
        [2, 1, 2, 1, 0]
        """
        places: dict[int, list[int]] = {page: [] for page in self._counts}
        groups = (pattern for pattern, repeats in self._patterns(limit) for _ in range(repeats))
        for home, pattern in enumerate(groups):
            for page, count in pattern:
                places[page] += [home] * count
        return [places[page].pop() for page in self._pages]

    def _patterns(self, limit: int) -> list[tuple[Pattern, int]]:
        """Each kind of group, with the number of groups of that kind."""
        left, sizes = dict(self._counts), list(self._counts)
        patterns = []
        while sizes:
            pattern, room, place = [], limit, len(sizes)
            while place := bisect_right(sizes, room, hi=place):
                place -= 1
                page = sizes[place]
                count = min(left[page], room // page)
                pattern.append((page, count))
                room -= page * count
            repeats = min([left[page] // count for page, count in pattern])
            for page, count in pattern:
                left[page] -= count * repeats
                if not left[page]:
                    del sizes[bisect_right(sizes, page) - 1]
            patterns.append((pattern, repeats))
        return patterns
