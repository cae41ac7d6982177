"""Every error that multikv raises on purpose. A `code` is the error's name in JSON."""

from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from heapq import nlargest
from typing import ClassVar

_COMPARED_WORDS, _COMPARED_LETTERS = 200, 200


class MultikvError(Exception):
    """The base of all the errors below."""

    code: ClassVar[str]


class BadInput(MultikvError, ValueError):
    """A file or an option is malformed.

    >>> print(BadInput("must be greater than 0", "dim").inside("caches[2]").in_file("t.json"))
    t.json: caches[2].dim: must be greater than 0
    """

    code = "bad_input"

    def __init__(self, cause: str, field: str = "", file: str = "") -> None:
        super().__init__(cause, field, file)
        self.cause, self.field, self.file = cause, field, file

    def __str__(self) -> str:
        return ": ".join(part for part in (self.file, self.field, self.cause) if part)

    def inside(self, parent: str) -> "BadInput":
        """The same error, seen from the object that holds the field."""
        return BadInput(self.cause, ".".join(filter(None, (parent, self.field))), self.file)

    def in_file(self, file: str) -> "BadInput":
        """The same error, naming its file."""
        return BadInput(self.cause, self.field, self.file or file)


class Unsupported(MultikvError):
    """The input is valid, and this backend does not handle it. The suite reports a skip."""

    code = "unsupported"


class MissingPackage(Unsupported, BadInput):
    """A package is absent or too old. A check is skipped; a command ends as for bad input."""


class PlanRefused(MultikvError):
    """No plan exists for this topology and these options."""


class IncompatiblePages(PlanRefused):
    """The caches cannot be grouped or placed as the policy and layout ask."""

    code = "incompatible_pages"


class OutOfMemory(PlanRefused):
    """One request of `max_len` tokens does not fit."""

    code = "out_of_memory"


class UnknownCache(MultikvError):
    """The index has no such name, flat index or slot."""

    code = "unknown_cache"


class WrongIndexType(MultikvError, TypeError):
    """One of the four index types was used as another."""

    code = "wrong_index_type"


class EventRefused(MultikvError):
    """The allocator refused an event, and is exactly as it was before."""


class PoolFull(EventRefused):
    """There are too few free blocks."""

    code = "pool_full"


class UnknownRequest(EventRefused):
    """The request was never admitted, or has been freed."""

    code = "unknown_request"


class DuplicateRequest(EventRefused):
    """The name of a new request is in use."""

    code = "duplicate_request"


class OutOfTurn(EventRefused):
    """The request is preempted, is not, or awaits a rollback, and the event needs otherwise."""

    code = "out_of_turn"


class BadEvent(EventRefused):
    """The event has no tokens, too many tokens or drafts, or one request twice."""

    code = "bad_event"


class TooLong(EventRefused):
    """The request would be longer than `max_len`."""

    code = "too_long"


class RollbackTooFar(EventRefused):
    """A rollback reaches past the drafts of the request's last step."""

    code = "rollback_too_far"


@lru_cache(maxsize=256)
def _closest(word: str, known: tuple[str, ...]) -> list[str]:
    """The suite asks every index for the same absent names."""
    return get_close_matches(word, known, n=1)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt word.

    >>> suggestion("head", ["heads", "dtype"]), suggestion("KV", ["kv", "state"])
    ("; did you mean 'heads'?", "; did you mean 'kv'?")
    """

    def folded(text: str) -> str:
        return text[-_COMPARED_LETTERS:].lower()

    # difflib is slow, so among very many words it sees those that share most runs of letters.
    wanted, words = folded(word), {folded(each): each for each in known}
    runs = {wanted[start : start + 4] for start in range(len(wanted))}
    near = nlargest(_COMPARED_WORDS, words, key=lambda each: sum(run in each for run in runs))
    matches = _closest(wanted, tuple(near))
    return f"; did you mean {words[matches[0]]!r}?" if matches else ""
