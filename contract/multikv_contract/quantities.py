"""Sizes, token counts and other numbers, as people type them in flags and files."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from multikv_contract.errors import BadInput

_NUMBER = r"-?(?:\d{1,3}(?:,\d{3}){1,9}|\d(?:_?\d){0,30})(?:\.\d{1,20})?(?:e\+?\d{1,2})?"
_QUANTITY = re.compile(rf"({_NUMBER})\s*([a-z]*)")


@dataclass(frozen=True, eq=False)
class Quantity:
    """
    >>> SIZE.read("40 gib"), SIZE.read("1.5MB"), SIZE.read("4e10")
    (42949672960, 1500000, 40000000000)
    >>> TOKENS.read("128k"), TOKENS.read("131,072"), NUMBER.read("16.0")
    (131072, 131072, 16)
    """

    name: str
    units: Mapping[str, int]
    meaning: str

    def read(self, text: str) -> int:
        """Raises `BadInput`. With a unit, a fraction of a byte or token is dropped."""
        match = _QUANTITY.fullmatch(text.strip().lower())
        if match and f"{match[2]}ib" in self.units:
            unit = match[2].upper()
            raise BadInput(f"{text!r:.60} is ambiguous: write {unit}iB or {unit}B")
        if match and match[2] in self.units:
            amount, scale = Fraction(re.sub("[,_]", "", match[1])), self.units[match[2]]
            if scale > 1 or amount.denominator == 1:
                return int(amount * scale)
        raise BadInput(f"must be {self.meaning}, not {text!r:.60}")


_BYTES = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _BYTES |= {f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power}

SIZE = Quantity("size", _BYTES, "a whole number of bytes, or a size such as 40GiB")
TOKENS = Quantity("tokens", {"": 1, "k": 1024, "m": 1024**2}, "a whole number, such as 64 or 128k")
NUMBER = Quantity("integer", {"": 1}, "a whole number")
