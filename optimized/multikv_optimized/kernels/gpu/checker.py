"""Watches every load and store of a kernel in Triton's interpreter.

It finds what a comparison of results can miss: an access that is out of bounds or in a neighbour's
page, a race between programs, and a 32-bit overflow. It also counts the bytes moved.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from triton.runtime import interpreter

from multikv_contract import Page
from multikv_optimized.kernels.batch import Array
from multikv_optimized.kernels.gpu.runtime import Launch, intercepted

Blocks = Iterable[tuple[Page, Iterable[int]]]
_SEVERAL = -1
_MOST_DENSE = 2**26


class KernelFault(Exception):
    """Raised before the faulty access is made."""


class _Sparse(dict[int, int]):
    """Stands in for an array of zeros, where a tensor is too large to have one beside it."""

    def __getitem__(self, places: Any) -> Any:
        return np.array([self.get(place, 0) for place in places.tolist()])

    def __setitem__(self, places: Any, programs: Any) -> None:
        self.update(zip(places.tolist(), np.broadcast_to(programs, places.shape), strict=True))


@dataclass
class _Argument:
    """A tensor of a launch. For each number of one that is written: which program touched it."""

    name: str
    start: int
    end: int
    writers: Array | _Sparse | None
    readers: Array | _Sparse | None


class Checker:
    """`moved` counts, for each kernel, the distinct bytes of every load and store."""

    def __init__(self, pool: Tensor | None = None) -> None:
        self.moved: Counter[str] = Counter()
        self._pool = pool
        self._allowed: dict[bool, list[tuple[int, int]]] | None = None

    def allow(self, *, read: Blocks = (), write: Blocks = ()) -> None:
        """From now on, these are the only pages of the pool that a kernel may touch."""
        self._allowed = {
            storing: [
                (page.offset + block * page.stride, page.bytes)
                for page, blocks in pages
                for block in blocks
            ]
            for storing, pages in ((False, read), (True, write))
        }

    @contextmanager
    def watching(self) -> Iterator["Checker"]:
        with intercepted(self.run):
            yield self

    def run(self, launch: Launch) -> None:
        self._kernel = launch.kernel.name
        self._arguments = [
            _argument(name, value, name in launch.kernel.writes)
            for name, value in launch.arguments.items()
            if isinstance(value, Tensor)
        ]
        builder = interpreter.interpreter_builder
        hooks = {
            "create_masked_load": self._access(builder.create_masked_load, storing=False),
            "create_masked_store": self._access(builder.create_masked_store, storing=True),
            "create_add": self._arithmetic(builder.create_add, np.add),
            "create_sub": self._arithmetic(builder.create_sub, np.subtract),
            "create_mul": self._arithmetic(builder.create_mul, np.multiply),
        }
        vars(builder).update(hooks)
        try:
            launch.run()
        except Exception as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, KernelFault):
                cause = cause.__cause__
            if cause is None:
                raise
            raise cause from None
        finally:
            for name in hooks:
                delattr(builder, name)

    def _fault(self, what: str) -> KernelFault:
        program = interpreter.interpreter_builder.grid_idx
        return KernelFault(f"{self._kernel}, program {program}: {what}")

    def _arithmetic(self, original: Callable[..., Any], exact: np.ufunc) -> Callable[..., Any]:
        def checked(left: Any, right: Any) -> Any:
            result = original(left, right)
            if result.data.dtype == np.int32 and not np.array_equal(
                exact(left.data, right.data, dtype=np.int64), result.data
            ):
                raise self._fault(f"a 32-bit {exact.__name__} overflows")
            return result

        return checked

    def _access(self, original: Callable[..., Any], *, storing: bool) -> Callable[..., Any]:
        def checked(pointers: Any, *others: Any) -> Any:
            lanes = pointers.data[others[1 if storing else 0].data].astype(np.int64)
            if len(lanes):
                self._check(lanes, pointers.get_element_ty().primitive_bitwidth // 8, storing)
            return original(pointers, *others)

        return checked

    def _check(self, lanes: Array, size: int, storing: bool) -> None:
        addresses = np.sort(lanes)
        addresses = addresses[np.diff(addresses, prepend=-1) != 0]
        self.moved[self._kernel] += len(addresses) * size
        verb = "writes" if storing else "reads"
        low, high = int(addresses[0]), int(addresses[-1]) + size
        owners = [one for one in self._arguments if one.start <= low and high <= one.end]
        if not owners:
            raise self._fault(f"{verb} out of bounds")
        owner = max(owners, key=lambda one: one.writers is not None)
        if self._pool is not None and self._allowed is not None:
            offsets = addresses - self._pool.data_ptr()
            if 0 <= offsets[0] < len(self._pool) and not _within(
                offsets, size, self._allowed[storing]
            ):
                raise self._fault(f"{verb} a neighbour's page")
        if owner.writers is None or owner.readers is None:
            if storing:
                raise self._fault(f"writes {owner.name}, which is an input")
            return

        builder = interpreter.interpreter_builder
        program = 1 + int(np.ravel_multi_index(builder.grid_idx, builder.grid_dim))
        places = (addresses - owner.start) // size
        writers, readers = owner.writers[places], owner.readers[places]
        other_reader = (readers != 0) & (readers != program)
        raced = ((writers != 0) & (writers != program)).any()
        if raced or (storing and (other_reader.any() or len(addresses) < len(lanes))):
            raise self._fault(f"races on {owner.name}")
        if storing:
            owner.writers[places] = program
        else:
            owner.readers[places] = np.where(other_reader, _SEVERAL, program)


def _argument(name: str, tensor: Tensor, written: bool) -> _Argument:
    def marks() -> Array | _Sparse:
        return np.zeros(tensor.numel(), np.int32) if tensor.numel() <= _MOST_DENSE else _Sparse()

    writers, readers = (marks(), marks()) if written else (None, None)
    return _Argument(name, tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, writers, readers)


def _within(offsets: Array, size: int, pages: list[tuple[int, int]]) -> bool:
    if not pages:
        return False
    starts, sizes = np.array(sorted(pages)).T
    page = np.searchsorted(starts, offsets, side="right") - 1
    return bool(((page >= 0) & (offsets + size <= starts[page] + sizes[page])).all())
