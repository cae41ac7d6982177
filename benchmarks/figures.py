"""Writing the figures into docs/performance.md."""

import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from benchmarks import ROOT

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


def markdown(device: str, rows: Sequence[Sequence[str]], skipped: Sequence[str]) -> str:
    table = [f"| {' | '.join(row)} |" for row in (HEADINGS, ["---"] * len(HEADINGS), *rows)]
    source = f"Measured by `python -m benchmarks --write` on {hardware(device)}."
    return "\n\n".join([source, "\n".join(table), *skipped])


def write(device: str, text: str, page: Path = PAGE) -> None:
    """Replaces what stands between the device's two markers."""
    opening, closing = f"<!-- {device} figures -->\n", f"\n<!-- end of {device} figures -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"{page}: has no place for the {device} figures")
    page.write_text(before + opening + text + closing + after, encoding="utf-8")
