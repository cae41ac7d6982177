"""The caches of one model, as its family declares them layer by layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from multikv_contract import (
    Cache,
    Dtype,
    Keep,
    KvCache,
    LatentCache,
    Layout,
    PagedCache,
    StateCache,
    StateTensor,
)
from multikv_contract.limits import MAX_LAYERS
from multikv_models.families.config import Config
from multikv_models.families.kv_formats import HEAD_BYTES
from multikv_models.families.serving import Serving

T = TypeVar("T")


@dataclass(frozen=True)
class Layer:
    """A layer of the model, or of its draft model. `path` begins the names of its caches."""

    number: int
    path: str
    draft: bool = False


@dataclass(frozen=True)
class Row:
    """The row of a latent cache. `packed_bytes` is its size where quantization sets that."""

    dim: int
    dtype: Dtype
    packed_bytes: int | None = None


@dataclass
class Declared:
    """What a family fills in. A cache's role is the part of its name after the layer's.

    `drafter` has the caches of a separate draft model. `layout` is the one that vLLM picks, and
    `unmodelled` says where vLLM's capacity may differ. A step has at least `least_batch_tokens`
    unless the user says otherwise. `formats` are the packed KV dtypes that some cache took.
    """

    serving: Serving
    caches: list[Cache] = field(default_factory=list)
    borrows: dict[str, str] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)
    checkpoint_blocks: int = 0
    block_reason: str | None = None
    kv_dtype_note: str | None = None
    groups: dict[int, list[str]] = field(default_factory=dict)
    drafter: list[PagedCache] = field(default_factory=list)
    layout: Layout = "layer"
    listed: bool = True
    unmodelled: list[str] = field(default_factory=list)
    least_batch_tokens: int = 0
    formats: set[str] = field(default_factory=set)

    def layers(self, kinds: Sequence[T]) -> list[tuple[Layer, T]]:
        """The model's layers, each with its kind."""
        prefix = self.serving.prefix
        return [(Layer(number, f"{prefix}.{number}"), kind) for number, kind in enumerate(kinds)]

    def draft_layers(
        self, config: Config, key: str, kind: T, *, default: int = 0, prefix: str = "model.layers"
    ) -> list[tuple[Layer, T]]:
        """The draft layers that a field counts, named on from the model's last layer."""
        if not self.serving.own_drafter:
            return []
        count = config.number(key, default, least=0, most=MAX_LAYERS)
        numbers = range(config.layers, config.layers + count)
        return [(Layer(number, f"{prefix}.{number}", draft=True), kind) for number in numbers]

    def mtp_layers(
        self, kinds: Sequence[T], after: int, prefix: str = "mtp.layers"
    ) -> list[tuple[Layer, T]]:
        """Draft layers that are named from 0, in a module of their own."""
        if not self.serving.own_drafter:
            return []
        return [
            (Layer(after + place, f"{prefix}.{place}", draft=True), kind)
            for place, kind in enumerate(kinds)
        ]

    def kv(
        self,
        layer: Layer,
        role: str,
        heads: int,
        key_dim: int,
        value_dim: int = 0,
        *,
        block_tokens: int,
        dtype: Dtype | None = None,
        keep: Keep = "all",
        span: int | None = None,
        replicated: bool = False,
        group: int | None = None,
    ) -> None:
        packed_bytes, packing = None, self.serving.kv_format
        if dtype is None and packing in HEAD_BYTES:
            dtype, packed_bytes = "uint8", HEAD_BYTES[packing](key_dim, value_dim or key_dim)
            self.formats.add(packing)
        cache = KvCache(
            name=f"{layer.path}.{role}",
            layer=layer.number,
            draft=layer.draft,
            heads=heads,
            key_dim=key_dim,
            value_dim=value_dim,
            block_tokens=block_tokens,
            dtype=dtype or self.serving.kv_dtype,
            row_bytes=packed_bytes,
            replicated=replicated and self.serving.dcp > 1,
            keep=keep,
            span=span,
        )
        self._add(cache, group)

    def latent(
        self,
        layer: Layer,
        role: str,
        row: Row,
        *,
        block_tokens: int,
        tokens_per_row: int = 1,
        window: int | None = None,
        page_align: int = 1,
        group: int | None = None,
    ) -> None:
        cache = LatentCache(
            name=f"{layer.path}.{role}",
            layer=layer.number,
            draft=layer.draft,
            dim=row.dim,
            dtype=row.dtype,
            row_bytes=row.packed_bytes,
            block_tokens=block_tokens,
            tokens_per_row=tokens_per_row,
            keep="window" if window else "all",
            span=window,
            page_align=page_align,
        )
        self._add(cache, group)

    def state(
        self,
        layer: Layer,
        role: str,
        tensors: Sequence[StateTensor],
        *,
        block_tokens: int,
        group: int | None = None,
    ) -> None:
        cache = StateCache(
            name=f"{layer.path}.{role}",
            layer=layer.number,
            draft=layer.draft,
            tensors=tuple(tensors),
            block_tokens=block_tokens,
        )
        self._add(cache, group)

    def borrow(self, layer: Layer, role: str, owner: Layer) -> None:
        self.borrows[f"{layer.path}.{role}"] = f"{owner.path}.{role}"

    def published_groups(self) -> tuple[tuple[str, ...], ...]:
        """The groups that the family numbered; if it numbered none, one for each shape."""
        if self.groups:
            return tuple(tuple(self.groups[group]) for group in sorted(self.groups))
        shapes: dict[Cache, list[str]] = {}
        for cache in self.caches:
            shape = replace(cache, name="shape", layer=0, draft=False)
            shapes.setdefault(shape, []).append(cache.name)
        return tuple(tuple(names) for names in shapes.values())

    def _add(self, cache: Cache, group: int | None) -> None:
        self.caches.append(cache)
        if group is not None:
            self.groups.setdefault(group, []).append(cache.name)
