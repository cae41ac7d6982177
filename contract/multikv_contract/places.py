"""The four index types, and the container that tells them apart.

None of them is an `int`, so none can index a list or a tensor by accident.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from multikv_contract.errors import UnknownCache, WrongIndexType


@dataclass(frozen=True, slots=True, repr=False)
class _Place:
    value: int

    def __post_init__(self) -> None:
        if isinstance(self.value, _Place):
            raise WrongIndexType(f"{self.value!r} cannot be made a {type(self).__name__}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value})"


class FlatIndex(_Place):
    """A cache's place among all the entries of the index."""

    __slots__ = ()


class PagedSlot(_Place):
    """A paged cache's place among the paged caches."""

    __slots__ = ()


class RecurrentSlot(_Place):
    """A state's place among the states."""

    __slots__ = ()


class GroupId(_Place):
    """A group's place in the plan."""

    __slots__ = ()


Place = TypeVar("Place", FlatIndex, PagedSlot, RecurrentSlot, GroupId)
Item = TypeVar("Item")


def require(place: object, kind: type[Place]) -> Place:
    """`place`, if it is of this index type."""
    if not isinstance(place, kind):
        raise WrongIndexType(f"expected a {kind.__name__}, got {place!r}")
    return place


class Container(Generic[Place, Item]):
    """A sequence that only one index type can index.

    >>> paged = Container(PagedSlot, ["latent", "indexer"])
    >>> paged[PagedSlot(1)]
    'indexer'
    >>> paged[FlatIndex(1)]
    Traceback (most recent call last):
    multikv_contract.errors.WrongIndexType: expected a PagedSlot, got FlatIndex(1)
    """

    def __init__(self, kind: type[Place], items: Iterable[Item]) -> None:
        self._kind: type[Place] = kind
        self._items = tuple(items)

    def __getitem__(self, place: Place) -> Item:
        value = require(place, self._kind).value
        if not 0 <= value < len(self._items):
            raise UnknownCache(f"{place!r} is out of range: there are {len(self._items)}")
        return self._items[value]

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)
