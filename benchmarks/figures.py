"""Writing the figures into the docs."""

import platform
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from benchmarks import ROOT, shares
from benchmarks.shares import Profile
from benchmarks.timing import Line

PAGE = ROOT / "docs" / "performance.md"
HEADINGS = ("Work", "Ours", "Beside", "Ratio (quartiles)", "Target", "")


def hardware(device: str) -> str:
    if device == "cuda":
        machine = torch.cuda.get_device_name()
    else:
        names = []
        with suppress(OSError):
            names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = names[0] if names else platform.processor() or platform.machine()
        vectors = torch.backends.cpu.get_cpu_capability()
        machine = f"{name} ({vectors}), {torch.get_num_threads()} threads"
    parts = [f"Python {platform.python_version()}"]
    for package in "torch", "triton", "numba", "transformers":
        with suppress(PackageNotFoundError):
            parts.append(f"{package} {version(package)}")
    return f"{machine}; {', '.join(parts)}"


def table(headings: Sequence[str], cells: Iterable[Sequence[str]]) -> str:
    rows = headings, ["---"] * len(headings), *cells
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _summary(lines: Sequence[Line]) -> list[str]:
    """One row for lines of a kind, named by what their names share."""
    first, names = lines[0], [line.work.split(", ") for line in lines]
    work = ", ".join(part for part in names[0] if all(part in name for name in names))
    ends = sorted(lines, key=lambda line: line.shown(line.ratio))
    ratios = " to ".join(dict.fromkeys(line.written(line.ratio) for line in (ends[0], ends[-1])))
    met = f"{sum(not line.missed for line in lines)} of {len(lines)}" if first.target else ""
    return [work, first.peer.partition(":")[0], ratios, str(first.target or ""), met]


def markdown(device: str, results: Sequence[Line | Profile], skipped: Sequence[str]) -> str:
    """The range of each kind of line, and then each line that misses its target."""
    lines = [one for one in results if isinstance(one, Line)]
    kinds: dict[object, list[Line]] = {}
    for line in lines:
        kind = line.work.partition(", ")[0], line.peer.partition(":")[0], line.target
        kinds.setdefault(kind, []).append(line)
    parts = [
        f"Measured by `python -m benchmarks --write` on {hardware(device)}.",
        table(("Work", "Beside", "Ratio", "Target", "Lines met"), map(_summary, kinds.values())),
        *skipped,
    ]
    profiles = {one.work: one.cells()[1:] for one in results if isinstance(one, Profile)}
    if missed := [
        [*one.cells()[:4], ", ".join(profiles.get(one.work, ()))] for one in lines if one.missed
    ]:
        profile = ", ".join(shares.HEADINGS[1:]).capitalize()
        parts += ["### The misses", table((*HEADINGS[:4], profile), missed)]
    return "\n\n".join(parts)


def write(device: str, text: str, page: Path = PAGE) -> None:
    """Replaces what stands between the device's two markers."""
    opening, closing = f"<!-- {device} figures -->\n", f"\n<!-- end of {device} figures -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"{page}: has no place for the {device} figures")
    page.write_text(before + opening + text + closing + after, encoding="utf-8")
