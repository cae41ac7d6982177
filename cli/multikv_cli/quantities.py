"""Sizes and token counts as people type them."""

import re
from decimal import Decimal

import click

_NUMBER = re.compile(r"\s*((?:\d{1,3}(?:,\d{3})+|\d[\d_]{0,30})(?:\.\d{1,20})?)\s*([a-z]*)\s*")


class Quantity(click.ParamType[int]):
    """
    >>> MEMORY.convert("40 gib", None, None), MEMORY.convert("1.5MB", None, None)
    (42949672960, 1500000)
    >>> TOKENS.convert("128k", None, None), TOKENS.convert("131,072", None, None)
    (131072, 131072)
    """

    def __init__(self, name: str, units: dict[str, int], example: str) -> None:
        self.name, self._units, self._example = name, units, example

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> int:
        match = _NUMBER.fullmatch(str(value).lower())
        if match and f"{match[2]}ib" in self._units:
            unit = match[2].upper()
            self.fail(f"{value!r} is ambiguous: write {unit}iB or {unit}B", param, ctx)
        if not match or match[2] not in self._units:
            self.fail(f"{value!r} is not a positive number such as {self._example}", param, ctx)
        amount = Decimal(match[1].replace(",", "").replace("_", "")) * self._units[match[2]]
        if self._units[match[2]] == 1 and amount != int(amount):
            self.fail(f"{value!r} is not a whole number", param, ctx)
        if not 1 <= amount < 2**63:
            self.fail(f"{value!r} must be at least 1, and fit in 64 bits", param, ctx)
        return int(amount)


_BYTES = {"": 1, "b": 1}
for power, letter in enumerate("kmgt", start=1):
    _BYTES |= {f"{letter}b": 1000**power, f"{letter}ib": 1024**power}

MEMORY = Quantity("size", _BYTES, "40GiB or 42949672960")
TOKENS = Quantity("tokens", {"": 1, "k": 1024, "m": 1024**2}, "131072 or 128k")
