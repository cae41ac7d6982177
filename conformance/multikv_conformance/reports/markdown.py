"""Markdown, to paste into a pull request. Users' text stands only inside code."""

import re

from multikv_conformance.reports import text
from multikv_conformance.verdict.results import Run
from multikv_conformance.verdict.standing import standings, verdict
from multikv_conformance.verdict.words import printable
from multikv_contract import LEVELS


def markdown(run: Run) -> str:
    parts = [f"## multikv conformance: {verdict(run)}", text.summary(run)]
    parts += [_block(text.failure(result)) for result in run.findings]
    for standing in standings(run):
        name = printable(standing.backend)
        rows = [["", *LEVELS], ["---"] * (len(LEVELS) + 1)]
        for row, cells in run.table(standing.backend).items():
            rows.append([_code(printable(row)).replace("|", "\\|"), *map(text.cell, cells)])
        parts.append(f"### {_code(name)}: {standing.verdict}")
        parts.append(_block("\n".join(text.heading(standing))))
        parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        parts.append(_block("\n".join(text.remarks(run, standing))))
    parts.append(_block("\n".join(text.facts(run))))
    return "\n\n".join(filter(None, parts)) + "\n"


def _code(content: str) -> str:
    return f"{_fence(content, 1)} {content} {_fence(content, 1)}"


def _block(content: str) -> str:
    return content and f"{_fence(content, 3)}text\n{content}\n{_fence(content, 3)}"


def _fence(content: str, least: int) -> str:
    """More backticks than any run of them in the content."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])
