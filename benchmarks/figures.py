"""Writing the figures into the docs."""

import platform
import re
from collections.abc import Sequence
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


def _table(headings: Sequence[str], results: Sequence[Line | Profile]) -> str:
    rows = headings, ["---"] * len(headings), *(result.cells() for result in results)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def markdown(device: str, results: Sequence[Line | Profile], skipped: Sequence[str]) -> str:
    source = f"Measured by `python -m benchmarks --write` on {hardware(device)}."
    parts = [source, _table(HEADINGS, [one for one in results if isinstance(one, Line)]), *skipped]
    if profiles := [one for one in results if isinstance(one, Profile)]:
        parts += ["### Profiles of the misses", _table(shares.HEADINGS, profiles)]
    return "\n\n".join(parts)


def write(device: str, text: str, page: Path = PAGE) -> None:
    """Replaces what stands between the device's two markers."""
    opening, closing = f"<!-- {device} figures -->\n", f"\n<!-- end of {device} figures -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"{page}: has no place for the {device} figures")
    page.write_text(before + opening + text + closing + after, encoding="utf-8")
