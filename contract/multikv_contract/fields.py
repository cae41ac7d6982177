"""The scalar types of the JSON formats.

They carry their rules as annotations that pydantic reads, without importing it: kernels use the
contract's types on machines that have only torch and triton.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from multikv_contract import limits
from multikv_contract.quantities import NUMBER, SIZE, TOKENS, Quantity

FORMAT_VERSION: Literal[1] = 1


@dataclass(frozen=True)
class _Before:
    """Runs `clean` on a value before it is validated, and adds `rules` to its schema."""

    clean: Callable[[object], object]
    rules: tuple[tuple[str, int], ...] = ()

    def __get_pydantic_core_schema__(self, source: object, handler: Callable[..., Any]) -> object:
        function = {"type": "no-info", "function": self.clean}
        schema = handler(source) | dict(self.rules)
        return {"type": "function-before", "function": function, "schema": schema}


def _whole(quantity: Quantity, *rules: tuple[str, int]) -> _Before:
    def clean(value: object) -> object:
        if type(value) is int:
            return value
        if isinstance(value, bool):
            raise ValueError(f"must be a number, not {str(value).lower()}")
        if isinstance(value, float) and value.is_integer():
            return int(value)
        return quantity.read(value) if isinstance(value, str) else value

    return _Before(clean, rules)


def at_most(items: int) -> _Before:
    """Marks a list that is refused by its length, before any item is read."""

    def clean(value: object) -> object:
        if isinstance(value, list) and len(value) > items:
            raise ValueError(f"has {len(value):,} items, more than the limit of {items:,}")
        return value

    return _Before(clean, (("max_length", items),))


_DTYPE_SPELLINGS = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}


def dtype_name(value: object) -> object:
    """torch's name for a dtype, however it was spelt. Anything else is returned as it came.

    >>> dtype_name("BF16"), dtype_name("torch.float32")
    ('bfloat16', 'float32')
    """
    if not isinstance(value, str):
        return value
    name = value.strip().lower().removeprefix("torch.")
    return _DTYPE_SPELLINGS.get(name, name)


_SURROGATE = re.compile("[\ud800-\udfff]")


def _text(value: object) -> object:
    if isinstance(value, str) and _SURROGATE.search(value):
        raise ValueError("holds half of a surrogate pair, which is not text")
    return value


_ABOVE_0, _FROM_0, _INT64 = ("gt", 0), ("ge", 0), ("le", limits.MAX_INTEGER)
Positive = Annotated[int, _whole(NUMBER, _ABOVE_0, _INT64)]
Count = Annotated[int, _whole(NUMBER, _FROM_0, _INT64)]
Size = Annotated[int, _whole(SIZE, _ABOVE_0, _INT64)]
Tokens = Annotated[int, _whole(TOKENS, _ABOVE_0, ("le", limits.MAX_TOKENS))]
DraftTokens = Annotated[int, _whole(NUMBER, _FROM_0, ("le", limits.MAX_DRAFT_TOKENS))]
StepsInFlight = Annotated[int, _whole(NUMBER, _ABOVE_0, ("le", limits.MAX_STEPS_IN_FLIGHT))]
CheckpointBlocks = Annotated[int, _whole(NUMBER, _FROM_0, ("le", limits.MAX_CHECKPOINT_BLOCKS))]
Ranks = Annotated[int, _whole(NUMBER, _ABOVE_0, ("le", limits.MAX_RANKS))]
Name = Annotated[str, _Before(_text, (("min_length", 1),))]
CacheName = Annotated[
    str, _Before(_text, (("min_length", 1), ("max_length", limits.MAX_NAME_LETTERS)))
]
Version = Annotated[Literal[1], _whole(NUMBER)]
Dtype = Annotated[
    Literal[
        "int64",
        "int32",
        "int8",
        "uint8",
        "float32",
        "bfloat16",
        "float16",
        "float8_e4m3fn",
        "float8_e5m2",
    ],
    _Before(dtype_name),
]


@dataclass(frozen=True)
class TaggedBy:
    """Marks a union of records whose member is chosen by one field."""

    field: str

    def __get_pydantic_core_schema__(self, source: object, handler: Callable[..., Any]) -> object:
        from pydantic import Discriminator

        return Discriminator(self.field).__get_pydantic_core_schema__(source, handler)  # type: ignore[arg-type]


class Record:
    """The base of every type that is read from JSON: an unknown key is an error."""

    __slots__ = ()
    __pydantic_config__: ClassVar[dict[str, object]] = {"extra": "forbid"}
