"""The scalar types of the JSON formats.

They carry their rules as annotations that pydantic reads, without importing it: kernels use the
contract's types on machines that have only torch and triton.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

FORMAT_VERSION: Literal[1] = 1


@dataclass(frozen=True)
class _Before:
    """Runs `clean` on a value before it is validated, and adds `limits` to its schema."""

    clean: Callable[[object], object]
    limits: tuple[tuple[str, int], ...] = ()

    def __get_pydantic_core_schema__(self, source: object, handler: Callable[..., Any]) -> object:
        function = {"type": "no-info", "function": self.clean}
        schema = handler(source) | dict(self.limits)
        return {"type": "function-before", "function": function, "schema": schema}


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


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


def _text(value: object) -> object:
    if isinstance(value, str) and any("\ud800" <= letter <= "\udfff" for letter in value):
        raise ValueError("holds half of a surrogate pair, which is not text")
    return value


_INT64 = ("le", 2**63 - 1)
Positive = Annotated[int, _Before(_number, (("gt", 0), _INT64))]
Count = Annotated[int, _Before(_number, (("ge", 0), _INT64))]
Name = Annotated[str, _Before(_text, (("min_length", 1),))]
Version = Annotated[Literal[1], _Before(_number)]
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
