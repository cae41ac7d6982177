"""Matrix products in full float32, whatever the process has asked of torch.

An engine may allow TF32 or bfloat16 for the whole process. Their error is far above any tolerance,
and in a judge's own arithmetic it would be blamed on the cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_Setting = tuple[str, tuple[str, ...]]
_CPU: Any = torch.backends.mkldnn
_KINDS = torch.backends.cuda.matmul, _CPU.matmul, _CPU.conv
_asked: list[_Setting] = []


@contextmanager
def exact_products() -> Iterator[None]:
    """
    >>> torch.set_float32_matmul_precision("high")
    >>> with exact_products():
    ...     torch.backends.cuda.matmul.allow_tf32
    False
    >>> torch.backends.cuda.matmul.allow_tf32
    True
    >>> torch.set_float32_matmul_precision("highest")
    """
    _asked.append(_make_exact())
    try:
        yield
    finally:
        _restore(_asked.pop())


@contextmanager
def asked_products() -> Iterator[None]:
    """For a backend's own code, so that it is judged with the products that it would run with."""
    if not _asked:
        yield
        return
    _restore(_asked[0])
    try:
        yield
    finally:
        _asked[0] = _make_exact()


def _setting() -> _Setting:
    """torch keeps an older switch beside each kind's, and will not read it if they disagree."""
    older = "highest"
    with suppress(RuntimeError):
        older = torch.get_float32_matmul_precision()
    return older, tuple(kind.fp32_precision for kind in _KINDS)


def _make_exact() -> _Setting:
    before = _setting()
    if not {"none", "ieee"}.issuperset(before[1]):
        _restore(("highest", ("ieee",) * len(_KINDS)))
    return before


def _restore(setting: _Setting) -> None:
    if setting != _setting():
        torch.set_float32_matmul_precision(setting[0])
        for kind, precision in zip(_KINDS, setting[1], strict=True):
            kind.fp32_precision = precision
