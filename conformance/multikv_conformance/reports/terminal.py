"""Reports for a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from multikv_conformance.verdict.words import printable
from multikv_contract import LEVELS

if TYPE_CHECKING:
    from multikv_conformance.verdict.results import Run


def columns(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    """Rows in aligned columns. Whole numbers stand to the right, with commas.

    >>> print(columns([["name", "bytes"], ["a", 1024], ["bc", 8]]))
    name  bytes
    a     1,024
    bc        8
    """
    cells = [[f"{c:,}" if isinstance(c, int) else printable(str(c)) for c in r] for r in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [">" if isinstance(cell, int) else "<" for cell in rows[-1]]
    form = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return "\n".join(indent + form.format(*row).rstrip() for row in cells)


def suite_report(run: Run, *, tables: bool = True) -> str:
    """The failures; for each backend its verdict, its gaps and a table of rows by levels."""
    from multikv_conformance.reports import text  # `plan` needs only the columns
    from multikv_conformance.verdict.standing import standings

    parts = [text.failure(result) for result in run.findings]
    for standing in standings(run):
        name = standing.backend
        rows = [[row, *map(text.cell, cells)] for row, cells in run.table(name).items()]
        lines = text.heading(standing)
        lines += columns([["", *LEVELS], *rows]).splitlines() if tables and rows else []
        lines += text.remarks(run, standing)
        parts.append("\n  ".join([printable(f"{name}: {standing.verdict}"), *lines]))
    return "\n\n".join([*parts, "\n".join([*text.facts(run), text.summary(run)])])
