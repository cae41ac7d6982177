"""How `check`, `golden check` and `audit` end: with the same reports and exit status."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn, TypeVar

import click

from multikv_cli.inputs import FILE
from multikv_conformance.files import write_atomically
from multikv_conformance.reports.junit import junit
from multikv_conformance.reports.markdown import markdown
from multikv_conformance.reports.pages import suite_page
from multikv_conformance.verdict.results import Run
from multikv_conformance.verdict.standing import exit_status

Command = TypeVar("Command", bound=Callable[..., None])
STRICT = click.option("--strict", is_flag=True, help="Exit with 1 if there is a gap or a warning.")
_FORMATS = {
    "junit": (junit, "Write JUnit XML."),
    "markdown": (markdown, "Write Markdown, for a pull request."),
    "html": (suite_page, "Write a self-contained page."),
}


def report_files(command: Command) -> Command:
    for name, (_, words) in reversed(_FORMATS.items()):
        command = click.option(f"--{name}", type=FILE, help=words)(command)
    return command


def finish(run: Run, text: str, files: Mapping[str, Path | None]) -> NoReturn:
    click.echo(text)
    for name, path in files.items():
        if path is not None:
            write_atomically(path, _FORMATS[name][0](run))
    raise SystemExit(exit_status(run))
