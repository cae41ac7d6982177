"""A request's tokens, with a short name for each of their prefixes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import islice
from typing import Any, overload


@dataclass(frozen=True, eq=False)
class Prefix(Sequence[int]):
    """The first `length` of `tokens`. `digests[n]` stands for all the first n.

    A long prompt has thousands of prefixes, so they share the two lists, which only ever grow:
    `[:n]` copies no token, and `==` reads none.

    >>> prompt = Prefix.of([5, 6, 7])
    >>> list(prompt[:2]), prompt[:2] == Prefix.of([5, 6]), prompt[:2] == Prefix.of([4, 6])
    ([5, 6], True, False)
    >>> list(prompt + [8]), list(prompt + [9]), list(prompt)
    ([5, 6, 7, 8], [5, 6, 7, 9], [5, 6, 7])
    """

    tokens: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=lambda: [bytes(32)])
    length: int = 0

    @staticmethod
    def of(tokens: Iterable[int]) -> "Prefix":
        return tokens if isinstance(tokens, Prefix) else Prefix() + tokens

    @property
    def digest(self) -> bytes:
        return self.digests[self.length]

    def __add__(self, more: Iterable[int]) -> "Prefix":
        """Each digest covers the one before it and one more token."""
        tokens, digests = self.tokens, self.digests
        if self.length < len(tokens):  # a longer prefix has the rest of the lists
            tokens, digests = tokens[: self.length], digests[: self.length + 1]
        for token in more:
            digests.append(sha256(digests[-1] + b"%d" % token).digest())
            tokens.append(token)
        return Prefix(tokens, digests, len(tokens))

    @overload
    def __getitem__(self, place: int) -> int: ...

    @overload
    def __getitem__(self, place: slice) -> Sequence[int]: ...

    def __getitem__(self, place: Any) -> Any:
        places = range(self.length)[place]
        if isinstance(places, int):
            return self.tokens[places]
        if place.start is None and place.step is None:
            return Prefix(self.tokens, self.digests, len(places))
        return tuple(self.tokens[at] for at in places)

    def __iter__(self) -> Iterator[int]:
        return islice(self.tokens, self.length)

    def __len__(self) -> int:
        return self.length

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prefix) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)
