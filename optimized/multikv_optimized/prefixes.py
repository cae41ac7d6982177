"""Names for token prefixes, under which blocks are filed."""

from collections.abc import Sequence
from copy import copy
from hashlib import sha256
from typing import TypeAlias

Digests: TypeAlias = dict[int, bytes]
"""For some lengths, the digest of a request's first so many tokens."""


class PrefixHash:
    """A running SHA-256 of a request's tokens. Each token is read once.

    A digest depends on the tokens alone, and not on the pieces in which they came.

    >>> tokens, in_pieces = [5, 6, 7, 8], PrefixHash()
    >>> list(in_pieces.advance(tokens, 0, 3, 1))
    [1, 2, 3]
    >>> in_pieces.advance(tokens, 3, 4, 2) == PrefixHash().advance(tokens, 0, 4, 4)
    True
    """

    __slots__ = ("_hash", "_read")

    def __init__(self) -> None:
        self._hash = sha256()
        self._read = 0

    def advance(self, tokens: Sequence[int], start: int, end: int, step: int) -> Digests:
        """The digest at each multiple of `step`, above `start` and up to `end`."""
        digests = {}
        for length in range(start - start % step + step, end + 1, step):
            self._hash.update(b"%d," * (length - self._read) % tuple(tokens[self._read : length]))
            self._read = length
            digests[length] = self._hash.digest()
        return digests

    def fork(self) -> "PrefixHash":
        """A hash that goes on from here by itself."""
        child = copy(self)
        child._hash = self._hash.copy()
        return child
