"""What a backend declares about its store: its precision, its layouts and its features."""

from dataclasses import dataclass, replace
from typing import Any
from zlib import crc32

from multikv_contract import (
    Cache,
    Dtype,
    KvCache,
    Options,
    StateCache,
    StateTensor,
    Topology,
    Unsupported,
)

# For a page of keys and values, a matrix and a history: the usual layout, and the other.
_ROWS = ("token_major", "head_major")
_MATRIX = ("key_major", "value_major")
_HISTORY = ("channel_major", "history_major")
TRAIT_WORDS = {
    "precision": ("float32", "bfloat16", "float16", "cache"),
    "page_layouts": (*_ROWS, *_MATRIX, *_HISTORY),
    "features": ("padding", "parts"),
}
# The distance from 1 to the next number.
EPSILON: dict[Dtype, float] = {"float32": 0.0, "bfloat16": 2**-7, "float16": 2**-10}


@dataclass(frozen=True)
class Traits:
    """docs/engines.md says what each means."""

    precision: str = "float32"
    page_layouts: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    interpreted: bool = False

    @staticmethod
    def of(backend: object) -> "Traits":
        """A backend that replaces `store` inherits nothing that was declared for the old one."""
        found: dict[str, Any] = {}
        for owner in (backend, *type(backend).__mro__):
            members = getattr(owner, "__dict__", {})
            found |= {name: getattr(backend, name) for name in _FIELDS if name in members}
            if "store" in members:
                break
        return Traits(
            str(found.get("precision", "float32")),
            _words(found.get("page_layouts", ())),
            _words(found.get("features", ())),
            bool(found.get("interpreted")),
        )

    def words(self, what: str) -> tuple[str, ...]:
        return _words(getattr(self, what))

    def takes(self, topology: Topology) -> bool:
        has_parts = any(getattr(cache, "parts", ()) for cache in topology.caches)
        return "parts" in self.features or not has_parts

    def working_dtype(self, kept: Cache | StateTensor | None) -> Dtype:
        """That to which the store may round the operands and results of a call on a cache.

        >>> Traits("cache").working_dtype(StateTensor(shape=(4, 3), dtype="float8_e5m2"))
        'bfloat16'
        """
        if self.precision in ("bfloat16", "float16"):
            return "float16" if self.precision == "float16" else "bfloat16"
        if self.precision != "cache" or kept is None or isinstance(kept, StateCache):
            return "float32"
        return (
            kept.dtype if kept.dtype in EPSILON and not getattr(kept, "parts", ()) else "bfloat16"
        )

    def is_narrow(self, topology: Topology) -> bool:
        """Whether it may round any call on these caches."""
        kept = (
            each
            for cache in topology.caches
            for each in (cache.tensors if isinstance(cache, StateCache) else (cache,))
            if "float" in each.dtype or not isinstance(each, StateTensor)
        )
        return any(self.working_dtype(each) != "float32" for each in kept)

    def arranged(self, topology: Topology, options: Options) -> Topology:
        """With each page in a declared layout. Of two, a cache's name and the options choose."""
        if not self.takes(topology):
            raise Unsupported("the backend does not declare the feature parts")
        caches = []
        for cache in topology.caches:
            lot = crc32(f"{cache.name} {options.policy} {options.layout}".encode()) >> 8
            if isinstance(cache, KvCache):
                cache = replace(cache, head_major=self._is_other(_ROWS, cache.head_major, lot))
            elif isinstance(cache, StateCache):
                tensors = (self._turned(each, lot >> n) for n, each in enumerate(cache.tensors))
                cache = replace(cache, tensors=tuple(tensors))
            caches.append(cache)
        return replace(topology, caches=tuple(caches))

    def _turned(self, tensor: StateTensor, lot: int) -> StateTensor:
        pair = _MATRIX if len(tensor.shape) == 3 else _HISTORY
        is_turned = len(tensor.shape) > 1 and self._is_other(pair, tensor.transposed, lot)
        return replace(tensor, transposed=is_turned)

    def _is_other(self, pair: tuple[str, str], stated: bool, lot: int) -> bool:
        usual, other = (word in self.page_layouts for word in pair)
        return other and (not usual or stated or lot % 2 == 1)


_FIELDS = (*TRAIT_WORDS, "interpreted")
PLAIN = Traits()


def _words(declared: object) -> tuple[str, ...]:
    is_many = isinstance(declared, tuple | list | set | frozenset)
    return tuple(map(str, declared)) if is_many else (str(declared),)  # type: ignore[call-overload]
