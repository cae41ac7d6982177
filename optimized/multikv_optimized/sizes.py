"""Sizes, worked out once for each form of cache and not once for each cache."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import fields, replace
from math import lcm, prod
from operator import attrgetter
from typing import TypeAlias

from multikv_contract import (
    Cache,
    Dtype,
    GroupKeep,
    IncompatiblePages,
    KvCache,
    LatentCache,
    Options,
    StateCache,
)

_DTYPE_BYTES: dict[Dtype, int] = {
    "int64": 8,
    "int32": 4,
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "int8": 1,
    "uint8": 1,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
}


def _fields_but(*skipped: str) -> dict[str, Callable[[Cache], Hashable]]:
    """For each kind of cache, a function that reads all its other fields."""
    return {
        kind.kind: attrgetter(*(field.name for field in fields(kind) if field.name not in skipped))
        for kind in (KvCache, LatentCache, StateCache)
    }


_FORM_OF = _fields_but("name", "layer")
_SHAPE_OF = _fields_but("name", "layer", "draft")  # a group's caches agree on keep and span


class Form:
    """What caches have in common when they differ only in name and layer.

    `cache` is the first of them. Caches can share a table when their `table` is equal.
    """

    __slots__ = ("cache", "content", "keep", "page", "replicated", "shape", "span", "table")

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.shape = _SHAPE_OF[cache.kind](cache)
        self.content = _content(cache)
        align = cache.page_align if cache.kind == "latent" else 1
        self.page = cache.page_bytes or round_up(self.content, align)
        self.keep: GroupKeep = "state" if cache.kind == "state" else cache.keep
        self.span = None if cache.kind == "state" else cache.span
        self.replicated = cache.kind != "state" and cache.replicated
        extent = self.page if cache.kind == "state" else self.span
        self.table = (self.keep, cache.block_tokens, extent, self.replicated)

    def __str__(self) -> str:
        blocks = f"blocks of {self.cache.block_tokens} tokens"
        if self.keep == "state":
            return f"a state with {blocks} and a page of {self.page} bytes"
        span = f" of {self.span}" if self.span else ""
        return f"keeps {self.keep!r}{span} in {blocks}" + ", replicated" * self.replicated

    def changed(self, **changes: object) -> "Form":
        """The form after growth, padding or promotion."""
        return Form(replace(self.cache, **changes))  # type: ignore[arg-type]

    def shards(self, options: Options) -> int:
        """The ranks over which a block's tokens are spread."""
        return 1 if self.replicated or self.keep == "state" else options.dcp_size

    def blocks_per_request(self, options: Options) -> int:
        """The most blocks that one request holds in a group of this form."""
        block, span = self.cache.block_tokens, self.span or 0
        match self.keep:
            case "all":
                return ceil_div(ceil_div(options.max_len, self.shards(options)), block)
            case "window":
                return ceil_div(min(span - 1 + options.step_tokens, options.max_len), block) + 1
            case "chunk":
                return ceil_div(min(span + options.step_tokens, options.max_len), block)
            case "ring":
                return 1
            case "state":
                snapshots = 1 + options.checkpoint_blocks if options.prefix_caching else 0
                return 1 + options.draft_tokens + snapshots


Member: TypeAlias = tuple[str, Form]
"""A cache: its name and its form."""

Grouping: TypeAlias = list[list[Member]]


def measure(caches: Iterable[Cache]) -> list[Member]:
    """The caches with their forms. Caches of one form share one object."""
    forms: dict[Hashable, Form] = {}
    members = []
    for cache in caches:
        key = _FORM_OF[cache.kind](cache)
        form = forms.get(key)
        if form is None:
            form = forms[key] = Form(cache)
            if form.page < form.content:
                raise IncompatiblePages(
                    f"{cache.name!r} has page_bytes {form.page}, "
                    f"less than its content of {form.content} bytes"
                )
        members.append((cache.name, form))
    return members


def forms_of(members: Iterable[Member]) -> list[Form]:
    """The distinct forms, in order of first appearance."""
    return list({form: None for _, form in members})


def split_by(field: str, members: Sequence[Member]) -> Grouping:
    """The classes of caches whose forms agree in one field, in order of first appearance."""
    classes: dict[Hashable, list[Member]] = {}
    homes = {form: classes.setdefault(getattr(form, field), []) for form in forms_of(members)}
    for member in members:
        homes[member[1]].append(member)
    return list(classes.values())


def width(members: Iterable[Member]) -> int:
    """The bytes of these caches' pages side by side."""
    return sum([form.page for _, form in members])


def stride_align(members: Iterable[Member]) -> int:
    """The least stride that suits all these caches."""
    return lcm(*{form.cache.stride_align for _, form in members})


def ceil_div(value: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    """The least multiple that is at least `value`."""
    return value + -value % multiple


def _content(cache: Cache) -> int:
    if cache.kind == "state":
        return sum(prod(tensor.shape) * _DTYPE_BYTES[tensor.dtype] for tensor in cache.tensors)
    if cache.kind == "kv":
        heads, numbers = cache.heads, cache.key_dim + cache.value_dim
    else:
        heads, numbers = 1, cache.dim
    row = cache.row_bytes or numbers * _DTYPE_BYTES[cache.dtype]
    return heads * (cache.block_tokens // cache.tokens_per_row) * row
