"""How `check`, `golden check` and `audit` end: with the same reports and exit status."""

import sys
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
from multikv_conformance.verdict.words import printable
from multikv_contract import BadInput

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
    """Writes every report that can be written. If one cannot, the exit status is 2."""
    errors = []
    if cause := _echo(text):
        _echo(text, err=True)
        errors.append(f"stdout: cannot be written: {cause}")
    for name, path in files.items():
        try:
            if path is not None:
                write_atomically(path, _FORMATS[name][0](run))
        except BadInput as error:
            errors.append(str(error))
    for words in errors:
        _echo(printable(f"multikv: {words}"), err=True)
    raise SystemExit(2 if errors else exit_status(run))


def _echo(text: str, *, err: bool = False) -> str | None:
    """Why it cannot be written, if it cannot."""
    stream = "stderr" if err else "stdout"
    if getattr(sys, stream) is None:
        return "it is closed"
    try:
        click.echo(text, err=err)
    except OSError as error:
        setattr(sys, stream, None)  # or what it could not write would be tried again at exit
        return error.strerror
    return None
