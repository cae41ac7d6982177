"""What is mutated, and which levels of the suite judge it."""

import re
from dataclasses import dataclass
from pathlib import Path

from multikv_contract import LEVELS, Level
from mutation.mutants import ROOT, Mutant, mutants_of

_ADDRESSING = re.compile(r"mask|live|stride|offset|column|block|count|first|range|[<>]", re.I)
_IN_A_STORE = ("arithmetic", "backend", "pages", "store", "tables")


@dataclass(frozen=True)
class Target:
    """`path` is the optimized backend's. `cases` is the option's default.

    Of kernels, only masks, strides and bounds are mutated.
    """

    package: str
    globs: tuple[str, ...]
    path: str | None = None
    levels: tuple[Level, ...] = LEVELS
    without: tuple[str, ...] = ("__init__",)
    cases: tuple[str, ...] = ()

    def files(self) -> list[str]:
        folder = ROOT / self.package / f"multikv_{self.package}"
        found = (file for glob in self.globs for file in sorted(folder.glob(f"{glob}.py")))
        return [f.relative_to(ROOT).as_posix() for f in found if f.stem not in self.without]

    def reaches(self, level: Level, file: str) -> bool:
        """The last two levels are dear, so they judge only the store's own files."""
        return level in LEVELS[:3] or self.package != "reference" or Path(file).stem in _IN_A_STORE


def wanted_mutants(file: str) -> list[Mutant]:
    found = mutants_of(file)
    if "/kernels/" not in file:
        return found
    return [m for m in found if not m.removes_code and _ADDRESSING.search(m.change)]


def _kernels(folder: str, names: tuple[str, ...], path: str) -> Target:
    """Each of these mutants takes seconds to compile or to interpret."""
    globs = tuple(f"kernels/{folder}/{name}" for name in names)
    cases = ("*/store/arithmetic", "far-apart", "promoted", "awkward/store/mixed-published-block")
    return Target("optimized", globs, path, ("store",), cases=cases)


_KERNELS = ("attend", "rows", "select", "states")
_STORE = ("store", "copies", "overlap")
_SCHEDULING = ("scheduler", "tracing")  # they drive the backend, and are no part of it
_CHOICE_OF_DEVICE = ("__init__", "backend", "graph", "paths")
TARGETS = {
    "reference": Target("reference", ("*",), without=("__init__", *_SCHEDULING)),
    "optimized": Target(
        "optimized", ("*",), "numba", LEVELS[:3], without=(*_STORE, *_CHOICE_OF_DEVICE)
    ),
    "optimized-store": Target("optimized", _STORE, "numba", LEVELS[3:]),
    "triton": _kernels("gpu", _KERNELS, "interpreter"),
    "numba": _kernels("cpu", (*_KERNELS, "pages", "recurrence"), "numba"),
}
HOST_TARGETS = ("reference", "optimized", "optimized-store")
