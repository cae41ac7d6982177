"""Flags that take a size, a token count or another number."""

import click

from multikv_contract import BadInput
from multikv_contract.limits import MAX_INTEGER
from multikv_contract.quantities import Quantity


class Amount(click.ParamType[int]):
    def __init__(self, quantity: Quantity, least: int = 1, most: int = MAX_INTEGER) -> None:
        self.name, self._quantity, self._least, self._most = quantity.name, quantity, least, most

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> int:
        try:
            amount = self._quantity.read(str(value))
        except BadInput as error:
            self.fail(error.cause, param, ctx)
        if amount < self._least:
            self.fail(f"must be at least {self._least}, not {value!r}", param, ctx)
        if amount > self._most:
            self.fail(f"{value!r} is more than the limit of {self._most:,}", param, ctx)
        return amount
