"""Watches every load and store of any kernel in Triton's interpreter.

It finds what a comparison of results can miss: an access that is out of bounds or in a neighbour's
page, a race between programs, and a 32-bit overflow. It also counts the bytes moved.
"""

import operator
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton
from torch import Tensor
from triton.runtime import interpreter

from multikv_contract import Page
from multikv_optimized.kernels.batch import Array
from multikv_optimized.kernels.gpu import repeats, shortcuts
from multikv_optimized.kernels.gpu.interpreter import changed, corrected, watchers
from multikv_optimized.kernels.gpu.races import Access, race

Blocks = Iterable[tuple[Page, Iterable[int]]]
_builder = interpreter.interpreter_builder
_OURS = __file__, repeats.__file__, shortcuts.__file__
_NOT_KERNELS = (os.path.dirname(triton.__file__) + os.sep, *_OURS)
_ON_INTEGERS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_checkers: list["Checker"] = []


class KernelFault(Exception):
    """A stray access is stopped before it is made. A race is raised when its launch ends."""

    def __init__(self, message: str, kernel: str = "", argument: str = "") -> None:
        super().__init__(message)
        self.kernel, self.argument = kernel, argument


class _Origin(NamedTuple):
    """The argument that a pointer came from, and the bytes that it may reach."""

    name: str
    start: int
    end: int
    gap: range = range(0)  # between two arguments that a `where` chose from


_UNKNOWN = _Origin("an address", 1, 2**63)


class Checker:
    """`moved` counts, for each kernel, the distinct bytes of every load and store.

    A race that `excuses` accepts is not raised. With `backwards`, the last program runs first.
    """

    def __init__(
        self,
        pool: Tensor | None = None,
        *,
        stores_may_overlap: bool = False,
        excuses: Callable[[KernelFault], bool] = lambda _: False,
        backwards: bool = False,
    ) -> None:
        self._excuses, self._backwards = excuses, backwards
        self.moved: Counter[str] = Counter()
        self._pool, self._of_stores = pool, not stores_may_overlap
        self._allowed: dict[bool, list[tuple[int, int]]] | None = None
        self._writes: Collection[str] | None = None
        self._addressable: list[tuple[int, int]] | None = None

    def confine(self, tensors: Iterable[Tensor]) -> None:
        """From now on, a pointer that is made from a number must lie in one of their storages."""
        storages = (tensor.untyped_storage() for tensor in tensors)
        self._addressable = [(each.data_ptr(), each.nbytes()) for each in storages if each.nbytes()]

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
        """Checks, and corrects, every launch in the block. Of nested checkers the last watches."""
        _checkers.append(self)
        watchers.append(self._launch)
        try:
            with corrected():
                yield self
        finally:
            watchers.pop()
            _checkers.pop()

    @contextmanager
    def _launch(self, kernel: str, given: dict[str, Any], seen: dict[str, Any]) -> Iterator[bool]:
        self._kernel, self._overflow, self._has_atomics = kernel, "", False
        self._accesses: list[Access] = []
        for name, value in given.items():
            self._mark(name, value, seen[name])
        try:
            with changed(self._hooks()):
                yield self._backwards
            self._raise_race()
        except Exception as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, KernelFault):
                cause = cause.__cause__
            if cause is None:
                raise
            raise cause from None
        finally:
            self._accesses = []

    def _raise_race(self) -> None:
        while not self._has_atomics and (found := race(self._accesses, of_stores=self._of_stores)):
            store, other = found
            fault = KernelFault(
                f"{self._kernel}, program {other.program}, {other.line}: races on {other.argument}:"
                f" it {'writes' if other.storing else 'reads'} what program {store.program} writes"
                f" at {store.line}",
                self._kernel,
                other.argument,
            )
            if not self._excuses(fault):
                raise fault
            self._accesses = [one for one in self._accesses if one.argument != other.argument]

    def _mark(self, name: str, value: Any, pointer: Any) -> None:
        """A pointer's type object survives arithmetic and reshaping, so it carries the origin."""
        if isinstance(value, tuple):
            for nth, one in enumerate(value):
                self._mark(f"{name}[{nth}]", one, pointer[nth])
        elif isinstance(value, Tensor) and hasattr(pointer, "handle"):
            if self._writes is None:  # a view may be no more than a kernel's way into its storage
                start, size = value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
            else:
                start, size = value.data_ptr(), value.nbytes
            _set_origin(pointer.handle, _Origin(name, start, start + size))

    def _hooks(self) -> list[shortcuts.Change]:
        hooks = {
            "create_masked_load": self._load,
            "create_masked_store": self._store,
            "create_atomic_rmw": self._atomic_update,
            "create_atomic_cas": self._atomic_swap,
            "create_bitcast": _bitcast,
            "create_select": _select,
            "create_add": self._arithmetic(_builder.create_add, np.add),
            "create_sub": self._arithmetic(_builder.create_sub, np.subtract),
            "create_mul": self._arithmetic(_builder.create_mul, np.multiply),
        }
        return [(_builder, name, hook) for name, hook in hooks.items()]

    def _fault(self, what: str, argument: str = "") -> KernelFault:
        where = f"{self._kernel}, program {_builder.grid_idx}, {_line()}"
        return KernelFault(f"{where}: {what}", self._kernel, argument)

    def _arithmetic(self, original: Callable[..., Any], exact: np.ufunc) -> Callable[..., Any]:
        def checked(left: Any, right: Any) -> Any:
            result = original(left, right)
            if result.data.dtype == np.int32 and _wrapped(
                exact, left.data, right.data, result.data
            ):
                what = f"a 32-bit {exact.__name__} overflows"
                if self._writes is not None:
                    raise self._fault(what)
                # A hash, or a lane that is then masked, may overflow on purpose.
                self._overflow = f", after {what} at {_line()}"
            return result

        return checked

    def _load(self, pointers: Any, mask: Any, *others: Any, **named: Any) -> Any:
        self._check(pointers, mask.data, storing=False)
        return shortcuts.load(pointers, mask, *others, **named)

    def _store(self, pointers: Any, values: Any, mask: Any, *others: Any) -> Any:
        if self._check(pointers, mask.data, storing=True) and (
            self._writes is not None or _lanes_disagree(pointers.data, values.data, mask.data)
        ):
            name = _origin(pointers).name
            raise self._fault(f"races on {name}: two of its lanes write one number", name)
        return type(_builder).create_masked_store(_builder, pointers, values, mask, *others)

    def _atomic_update(self, kind: Any, pointers: Any, values: Any, mask: Any, *others: Any) -> Any:
        self._has_atomics = True
        self._check(pointers, mask.data, storing=True)
        return type(_builder).create_atomic_rmw(_builder, kind, pointers, values, mask, *others)

    def _atomic_swap(self, pointers: Any, *others: Any) -> Any:
        self._has_atomics = True
        self._check(pointers, np.ones(pointers.data.shape, bool), storing=True)
        return type(_builder).create_atomic_cas(_builder, pointers, *others)

    def _check(self, pointers: Any, mask: Array, *, storing: bool) -> bool:
        """Whether two lanes have one address."""
        lanes = pointers.data[mask.astype(bool, copy=False)].view(np.int64)
        if not len(lanes):
            return False
        lanes.sort()
        addresses = lanes
        if len(lanes) > 1 and np.count_nonzero(differs := lanes[1:] != lanes[:-1]) < len(differs):
            addresses = np.concatenate((lanes[:1], lanes[1:][differs]))
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        self.moved[self._kernel] += len(addresses) * size
        verb, (name, start, end, gap) = "writes" if storing else "reads", _origin(pointers)
        low, high = addresses.item(0), addresses.item(-1) + size
        if low < start or high > end:
            side = f"{start - low:,} bytes before" if low < start else f"{high - end:,} bytes past"
            raise self._fault(f"{verb} out of bounds, {side} {name}{self._overflow}", name)
        if gap and ((addresses + size > gap.start) & (addresses < gap.stop)).any():
            raise self._fault(f"{verb} out of bounds, outside {name}{self._overflow}", name)
        is_confined = name == _UNKNOWN.name and self._addressable is not None
        if is_confined and not _within(addresses, size, self._addressable or []):
            raise self._fault(f"{verb} an address in no tensor{self._overflow}", name)
        if self._pool is not None and self._allowed is not None:
            offsets = addresses - self._pool.data_ptr()
            if 0 <= offsets[0] < len(self._pool) and not _within(
                offsets, size, self._allowed[storing]
            ):
                raise self._fault(f"{verb} a neighbour's page, through {name}", name)
        if storing and self._writes is not None and name not in self._writes:
            raise self._fault(f"writes {name}, which is an input", name)
        self._accesses.append(Access(addresses, size, _builder.grid_idx, storing, name, _line()))
        return len(addresses) < len(lanes)


@contextmanager
def strictly(writes: Collection[str]) -> Iterator[None]:
    """Checks launches that store through these arguments alone, and have no excuse.

    A pointer stays inside its tensor, no two lanes store to one address, and nothing overflows.
    """
    checker = _checkers[-1] if _checkers else Checker()
    with checker.watching(), changed([(checker, "_writes", writes)]):
        yield


def _origin(pointers: Any) -> _Origin:
    return getattr(pointers.dtype.scalar, "origin", _UNKNOWN)


def _set_origin(pointers: Any, origin: _Origin) -> None:
    pointers.dtype = copy(pointers.dtype.scalar)
    pointers.dtype.origin = origin


def _bitcast(source: Any, target: Any) -> Any:
    result = type(_builder).create_bitcast(_builder, source, target)
    if result.dtype.is_ptr():
        _set_origin(result, _origin(source))
    return result


def _select(condition: Any, left: Any, right: Any) -> Any:
    result = type(_builder).create_select(_builder, condition, left, right)
    if result.dtype.is_ptr() and _origin(left) != _origin(right):
        low, high = sorted((_origin(left), _origin(right)), key=lambda origin: origin.start)
        gap = range(0) if low.gap or high.gap else range(low.end, high.start)
        either = _Origin(f"{low.name} or {high.name}", low.start, max(low.end, high.end), gap)
        _set_origin(result, _UNKNOWN if _UNKNOWN in (low, high) else either)
    return result


def _wrapped(exact: np.ufunc, left: Array, right: Array, result: Array) -> bool:
    if result.size == 1:
        return bool(_ON_INTEGERS[exact.__name__](left.item(), right.item()) != result.item())
    return bool(np.count_nonzero(exact(left, right, dtype=np.int64) != result))


def _lanes_disagree(pointers: Array, values: Array, mask: Array) -> bool:
    lanes, bits = pointers[mask], values[mask].view(f"u{values.itemsize}")
    order = np.argsort(lanes)
    lanes, bits = lanes[order], bits[order]
    return bool(((lanes[1:] == lanes[:-1]) & (bits[1:] != bits[:-1])).any())


def _line() -> str:
    """Where the kernel is."""
    frame = sys._getframe(1)
    while not (file := _kernel_file(frame.f_code.co_filename)) and frame.f_back:
        frame = frame.f_back
    return f"{file}:{frame.f_lineno}"


@cache
def _kernel_file(path: str) -> str:
    return "" if path.startswith(_NOT_KERNELS) else os.path.basename(path)


def _within(offsets: Array, size: int, pages: list[tuple[int, int]]) -> bool:
    if not pages:
        return False
    starts, sizes = np.array(sorted(pages)).T
    page = np.searchsorted(starts, offsets, side="right") - 1
    return bool(((page >= 0) & (offsets + size <= starts[page] + sizes[page])).all())
