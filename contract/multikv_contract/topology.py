"""A topology: the named caches of a model."""

from dataclasses import dataclass, field
from math import lcm
from typing import Annotated, Literal

from multikv_contract.errors import BadInput, suggestion
from multikv_contract.fields import (
    FORMAT_VERSION,
    CacheName,
    Count,
    Dtype,
    Name,
    Positive,
    Record,
    Size,
    TaggedBy,
    Tokens,
    Version,
    at_most,
)
from multikv_contract.limits import MAX_CACHES, MAX_DIMENSIONS, MAX_STRIDE_ALIGN, MAX_TENSORS

Keep = Literal["all", "window", "chunk", "ring"]


@dataclass(frozen=True, kw_only=True)
class _Cache(Record):
    name: CacheName
    layer: Count
    block_tokens: Tokens
    page_bytes: Size | None = None
    stride_align: Size = 1
    draft: bool = False


@dataclass(frozen=True, kw_only=True)
class RowPart(Record):
    """`dim` consecutive numbers of a head's row, kept in a dtype of their own.

    In fp8, each `scale_group` of them may share a scale. `multikv_contract.store` has the rule.
    """

    dim: Positive
    dtype: Dtype
    scale_group: Positive | None = None
    scale: Literal["float32", "power_of_two", "exponent"] = "float32"

    def __post_init__(self) -> None:
        if self.scale_group and not self.dtype.startswith("float8"):
            raise BadInput(f"goes with a float8 dtype, not {self.dtype}", "scale_group")
        if self.scale_group and self.dim % self.scale_group:
            raise BadInput(f"does not divide dim ({self.dim})", "scale_group")
        if not self.scale_group and self.scale != "float32":
            raise BadInput("has no meaning without scale_group", "scale")


@dataclass(frozen=True, kw_only=True)
class _PagedCache(_Cache):
    dtype: Dtype
    keep: Keep = "all"
    span: Tokens | None = None
    tokens_per_row: Tokens = 1
    row_bytes: Size | None = None
    parts: Annotated[tuple[RowPart, ...], at_most(MAX_TENSORS)] = ()
    scales_last: bool = False
    replicated: bool = False

    def __post_init__(self) -> None:
        if self.keep in ("window", "chunk") and self.span is None:
            raise BadInput(f"is needed when keep is {self.keep!r}", "span")
        if self.keep in ("all", "ring") and self.span is not None:
            raise BadInput(f"has no meaning when keep is {self.keep!r}", "span")
        if self.tokens_per_row > self.block_tokens:
            cause = f"is more than block_tokens ({self.block_tokens}), so a page would hold no row"
            raise BadInput(cause, "tokens_per_row")
        if self.parts and self.row_bytes is None:
            raise BadInput("is needed with parts", "row_bytes")
        if self.scales_last and not any(part.scale_group for part in self.parts):
            raise BadInput("has no meaning without a part that has scales", "scales_last")

    def _check_parts(self, width: int) -> None:
        if self.parts and (total := sum(part.dim for part in self.parts)) != width:
            raise BadInput(f"hold {total} numbers, and a head's row has {width}", "parts")


@dataclass(frozen=True, kw_only=True)
class KvCache(_PagedCache):
    """Paged keys and values: a row holds, for each head, a key and then a value.

    Without `value_dim`, a value is as long as a key. A `head_major` page holds all the rows of one
    head before those of the next.
    """

    kind: Literal["kv"] = "kv"
    heads: Positive
    key_dim: Positive
    value_dim: Positive = 0
    head_major: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.value_dim:
            object.__setattr__(self, "value_dim", self.key_dim)
        self._check_parts(self.key_dim + self.value_dim)


@dataclass(frozen=True, kw_only=True)
class LatentCache(_PagedCache):
    """A paged cache whose row is one vector."""

    kind: Literal["latent"] = "latent"
    dim: Positive
    page_align: Size = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_parts(self.dim)


@dataclass(frozen=True, kw_only=True)
class StateTensor(Record):
    """One tensor of a recurrent state. If `transposed`, its last two axes are swapped in memory."""

    shape: Annotated[tuple[Positive, ...], at_most(MAX_DIMENSIONS)]
    dtype: Dtype
    transposed: bool = False

    def __post_init__(self) -> None:
        if self.transposed and len(self.shape) < 2:
            raise BadInput("needs a shape of two axes or more", "transposed")


@dataclass(frozen=True, kw_only=True)
class StateCache(_Cache):
    """A recurrent state: its tensors stand back to back in one page."""

    kind: Literal["state"] = "state"
    tensors: Annotated[tuple[StateTensor, ...], at_most(MAX_TENSORS)]

    def __post_init__(self) -> None:
        if not self.tensors:
            raise BadInput("is empty", "tensors")


PagedCache = KvCache | LatentCache
Cache = KvCache | LatentCache | StateCache


@dataclass(frozen=True, kw_only=True)
class Topology(Record):
    """The caches of a model, the groups that it publishes, and the names that borrow a cache."""

    multikv: Version = FORMAT_VERSION
    name: Name
    caches: Annotated[tuple[Annotated[Cache, TaggedBy("kind")], ...], at_most(MAX_CACHES)]
    groups: tuple[tuple[Name, ...], ...] | None = None
    borrows: dict[Name, Name] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not self.caches:
            raise BadInput("is empty", "caches")
        places: dict[str, int] = {}
        for place, cache in enumerate(self.caches):
            if places.setdefault(cache.name, place) != place:
                cause = f"{cache.name!r} is also the name of caches[{places[cache.name]}]"
                raise BadInput(cause, f"caches[{place}].name")
        _check_alignment(self.caches)
        if self.groups is not None:
            _check_groups(self.groups, places)
        for borrower, owner in self.borrows.items():
            if borrower in places:
                raise BadInput(f"{borrower!r} is a cache, so it cannot borrow one", "borrows")
            if owner not in places:
                cause = f"{borrower!r} borrows {owner!r}, which is no cache"
                raise BadInput(cause + suggestion(owner, places), "borrows")


def _check_alignment(caches: tuple[Cache, ...]) -> None:
    common = 1
    for place, cache in enumerate(caches):
        common = lcm(common, cache.stride_align)
        if common > MAX_STRIDE_ALIGN:
            cause = f"takes the caches' common alignment past the limit of {MAX_STRIDE_ALIGN:,}"
            raise BadInput(cause, f"caches[{place}].stride_align")


def _check_groups(groups: tuple[tuple[str, ...], ...], caches: dict[str, int]) -> None:
    homes: dict[str, int] = {}
    for group, names in enumerate(groups):
        if not names:
            raise BadInput("is empty", f"groups[{group}]")
        for place, name in enumerate(names):
            where = f"groups[{group}][{place}]"
            if name not in caches:
                raise BadInput(f"{name!r} is no cache{suggestion(name, caches)}", where)
            if name in homes:
                raise BadInput(f"{name!r} is already in group {homes[name]}", where)
            homes[name] = group
    for name in caches:
        if name not in homes:
            raise BadInput(f"{name!r} is in no group", "groups")
