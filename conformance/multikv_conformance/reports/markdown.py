"""Markdown, to paste into a pull request. Users' text stands only inside code."""

import re

from multikv_conformance.reports import text
from multikv_conformance.verdict.results import Run
from multikv_conformance.verdict.words import printable
from multikv_contract import LEVELS


def markdown(run: Run) -> str:
    parts = [f"## multikv conformance: {'passed' if run.passed else 'failed'}", text.verdict(run)]
    parts += [_block(text.failure(result)) for result in run.findings]
    for backend in run.backends:
        rows = [["", *LEVELS], ["---"] * (len(LEVELS) + 1)]
        rows += [[row, *map(text.cell, cells)] for row, cells in run.table(backend).items()]
        name = printable(backend)
        parts.append(f"### {_fence(name, 1)} {name} {_fence(name, 1)}")
        parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    parts.append(_block("\n".join([text.facts(run), *text.remarks(run)])))
    return "\n\n".join(parts) + "\n"


def _block(content: str) -> str:
    return f"{_fence(content, 3)}text\n{content}\n{_fence(content, 3)}"


def _fence(content: str, least: int) -> str:
    """More backticks than any run of them in the content."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])
