"""Reading a message strictly: 4.0, "4" and true are not 4. Unknown keys are ignored."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from multikv_conformance.backends.protocol.failure import ProtocolError
from multikv_contract import BadInput
from multikv_contract.formats import from_answer
from multikv_contract.limits import MAX_INTEGER

Word = TypeVar("Word", bound=str)
T = TypeVar("T")
_RULE = "Each field of a message has the type that docs/protocol.md gives it."


@dataclass(frozen=True)
class Field:
    """A value in a message, whom it is about, and its path. An absent one has the value None.

    >>> Field({"sizes": [4, True]}, "counts")["sizes"].items()[1].wrong("a number").difference
    'sizes[1]: expected a number, got true'
    """

    value: object
    subject: str
    path: str = ""

    def __getitem__(self, key: str) -> "Field":
        path = f"{self.path}.{key}" if self.path else key
        return Field(self._object().get(key), self.subject, path)

    def __bool__(self) -> bool:
        return self.value is not None

    def about(self, subject: str) -> "Field":
        return replace(self, subject=subject, path="")

    def names(self) -> list[str]:
        """The keys of an object."""
        return [replace(self, value=key).text() for key in self._object()]

    def items(self) -> list["Field"]:
        if not isinstance(self.value, list):
            raise self.wrong("a list")
        return [Field(item, self.subject, f"{self.path}[{n}]") for n, item in enumerate(self.value)]

    def count(self, least: int = 0, most: int = MAX_INTEGER) -> int:
        if type(self.value) is not int or not least <= self.value <= most:
            too_large = type(self.value) is int and self.value > most
            raise self.wrong(f"at most {most}" if too_large else f"a whole number from {least}")
        return self.value

    def count_or_none(self, least: int = 0) -> int | None:
        return self.count(least) if self else None

    def counts(self, most: int = MAX_INTEGER) -> list[int]:
        value = self.value
        if isinstance(value, list) and all(type(n) is int and 0 <= n <= most for n in value):
            return value
        return [item.count(most=most) for item in self.items()]

    def text(self) -> str:
        value = self.value
        if not isinstance(value, str) or not value or value != whole_text(value):
            raise self.wrong("a string of text")
        return value

    def texts(self) -> tuple[str, ...]:
        return tuple(item.text() for item in self.items())

    def one_of(self, words: Sequence[Word]) -> Word:
        if self.value not in words:
            raise self.wrong(f"one of {', '.join(words)}")
        return words[words.index(self.value)]

    def record(self, kind: type[T]) -> T:
        try:
            return from_answer(kind, self.value)
        except BadInput as error:
            raise ProtocolError(
                self.subject, whole_text(str(error.inside(self.path))), _RULE
            ) from None

    def wrong(self, expected: str) -> ProtocolError:
        got = json.dumps(self.value) if self else "nothing"
        got = got if len(got) <= 120 else f"{got[:120]}…"
        difference = f"{self.path or 'value'}: expected {expected}, got {got}"
        return ProtocolError(self.subject, difference, _RULE)

    def _object(self) -> dict[str, object]:
        if not isinstance(self.value, dict):
            raise self.wrong("an object")
        return self.value


def whole_text(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no report could be written with."""
    return text.encode(errors="replace").decode()
