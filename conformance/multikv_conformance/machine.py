"""Faults of the machine, which say nothing about a backend.

An exhausted machine ends the run. As a skip, it would let a backend pass that asks for absurd
amounts of memory. A package that the machine lacks only skips the checks that need it.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from traceback import walk_tb

from multikv_contract import BadInput
from multikv_contract.errors import MissingPackage

# multikv's requirements: each one's module, and its name for pip.
PACKAGES = {
    name.removeprefix("pytest-").replace("-", "_"): name
    for name in (
        *("click", "coverage", "jinja2", "numpy", "pydantic", "pytest", "pytest-xdist", "rich"),
        *("typing-extensions", "huggingface-hub", "numba", "safetensors", "torch", "transformers"),
        *("filelock", "triton"),
    )
}
_SIGNS = {
    "is out of memory": re.compile(
        r"\b(_Array)?MemoryError\b|\b(CUDA|HIP|XPU|MPS)\b.{0,20}out of memory|_STATUS_ALLOC_FAILED"
        r"|[Cc]an(no|')t allocate memory|std::bad_alloc|failed to map segment|start new thread"
    ),
    "has no room for a file": re.compile(
        r"No space left on device|Disk quota exceeded|File too large|No usable temporary directory"
    ),
}
_FULL_BELOW_BYTES = 2**16


class MachineError(BadInput):
    """The run cannot go on, whatever the backend. Like bad input, it has exit status 2."""


def blame_machine(words: str, place: str = "") -> None:
    """Raises `MachineError` if an error's type and message are those of an exhausted machine.

    >>> blame_machine("ValueError: the pool is out of memory")
    >>> blame_machine("OutOfMemoryError: CUDA out of memory.")
    Traceback (most recent call last):
    multikv_conformance.machine.MachineError: the machine is out of memory: OutOfMemoryError: ...
    """
    for lack, signs in _SIGNS.items():
        if signs.search(words):
            said = " ".join(words.split()).removesuffix(":")[:300]
            raise MachineError(f"the machine {lack}: {said}{place}") from None


def require_packages(*modules: str) -> None:
    """Raises `MissingPackage` for the first of these `PACKAGES` that is not installed."""
    for module in modules:
        if module in PACKAGES and find_spec(module) is None:
            cause = f"{PACKAGES[module]} is not installed; multikv's full install brings it"
            raise MissingPackage(cause) from None


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    """A failed import of one of `PACKAGES` becomes `MissingPackage`. Any other is a fault."""
    try:
        yield
    except ImportError as error:
        first: BaseException = error
        while isinstance(first.__cause__, ImportError):  # transformers wraps it
            first = first.__cause__
        require_packages(str(getattr(first, "name", "")).partition(".")[0])
        if importer := _importer(first):
            cause = str(first).strip().partition("\n")[0]
            raise MissingPackage(f"{PACKAGES[importer]} cannot be imported: {cause}") from None
        raise


def _importer(error: BaseException) -> str | None:
    """The one of `PACKAGES` that was importing what it needs itself, if any was."""
    loading = (f for f, _ in walk_tb(error.__traceback__) if f.f_code.co_name == "<module>")
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in loading]
    return next((package for package in reversed(packages) if package in PACKAGES), None)


def require_room(folder: Path) -> None:
    """On a full disk, a write to a mapped file kills its process, and raises no error."""
    if shutil.disk_usage(folder).free < _FULL_BELOW_BYTES:
        raise MachineError(f"the machine has no room for a file in {folder}; set TMPDIR")


def _memory_kills() -> int:
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0


_EARLIER_KILLS = _memory_kills()


def require_no_memory_kill() -> None:
    """For a process that got SIGKILL: whether Linux has sent one for memory during this run."""
    if _memory_kills() > _EARLIER_KILLS:
        raise MachineError("the machine is out of memory, and killed a process of this run")
