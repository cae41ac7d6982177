"""`multikv audit`."""

import time
from functools import partial
from pathlib import Path

import click

from multikv_cli.reporting import STRICT, finish, report_files
from multikv_conformance.reports.terminal import suite_report
from multikv_conformance.runner.auditing import judge_file
from multikv_conformance.verdict.behaviours import CACHING
from multikv_conformance.verdict.finding import Notes
from multikv_conformance.verdict.results import Result, Run, Scope
from multikv_contract import BadInput

_DUE = (*CACHING, "preemptions")


@click.command()
@click.argument("paths", metavar="TRACE...", nargs=-1, required=True)
@STRICT
@report_files
def audit(paths: tuple[str, ...], strict: bool, **files: Path | None) -> None:
    """Judge traces that an engine has logged. A TRACE of - is stdin.

    Each is judged up to its first failure, and must have a step.
    """
    started, results = time.perf_counter(), []
    for path in dict.fromkeys(paths):
        name = "stdin" if path == "-" else path
        result = Result(name, (), name, "allocate", "trace").of(partial(_judge, path, name))
        results.append(result.replayed_by(path, "audit") if result.finding else result)
    scopes = [Scope(result.backend, due=_DUE) for result in results]
    run = Run(results, {}, [], time.perf_counter() - started, scopes, strict)
    finish(run, suite_report(run, tables=False), files)


def _judge(path: str, name: str) -> Notes:
    try:
        with open(0 if path == "-" else path, "rb") as file:
            return judge_file(file, name)
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}", file=name) from None
