"""`multikv check`."""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from multikv_cli.inputs import FILE
from multikv_cli.model import ModelFile
from multikv_cli.reporting import STRICT, finish, report_files
from multikv_conformance.backends.loading import with_every_path
from multikv_conformance.interrupts import Supervision
from multikv_conformance.reports import text
from multikv_conformance.reports.terminal import suite_report
from multikv_conformance.runner.planned import Judge
from multikv_conformance.suite.known import read_known_failures
from multikv_conformance.suite.run import run_suite
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.results import Result
from multikv_contract import LEVELS, Level


def _shard(_context: click.Context, _option: click.Parameter, value: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", value.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{value!r} is not I/N with I from 1 to N")
    return int(match[1]), int(match[2])


def _past_capture(stream: TextIO | None) -> TextIO | None:
    """The terminal, also while a check's stderr goes to a file."""
    if stream is None or not stream.isatty():
        return stream
    terminal = os.fdopen(os.dup(stream.fileno()), "w", encoding=stream.encoding)
    return click.get_current_context().with_resource(terminal)


@click.command()
@click.option("--backend", "backends", multiple=True, help="May be repeated.  [default: optimized]")
@click.option("--exec", "command", metavar="COMMAND", help="An engine that speaks the protocol.")
@click.option("--model", type=FILE, help="A config.json or its folder: check on its miniature.")
@click.option(
    "--level", "levels", multiple=True, type=click.Choice(LEVELS), help="May be repeated."
)
@click.option(
    "--judge", type=click.Choice(["exact", "invariants"]), default="exact", show_default=True
)
@click.option(
    "--case", "cases", multiple=True, metavar="GLOB", help="Such as 'glm-*/forward/decode-*'."
)
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, help="Of the generated cases.")
@click.option("--thorough", is_flag=True, help="Every scenario under every packing.")
@click.option("-x", "--exit-first", is_flag=True, help="Skip every check after a failure.")
@click.option("-v", "--verbose", is_flag=True, help="Log each check to stderr when it ends.")
@STRICT
@click.option("--known", type=FILE, help="A file of known failures.")
@click.option("--base", metavar="REV", help="Count the changes of the engine's checkout from here.")
@click.option("-n", "--workers", type=click.IntRange(0, 1024), help="[default: by cores and work]")
@click.option("--remote", multiple=True, metavar="SPEC", help="A pytest-xdist worker, as in --tx.")
@click.option("--shard", default="1/1", metavar="I/N", callback=_shard, help="Run one part of N.")
@click.option(
    "--failures", type=FILE, default="failures", show_default=True, help="Folder for reproducers."
)
@click.option("--traces", type=FILE, help="Folder in which to keep each check's traces.")
@report_files
@click.pass_obj
def check(
    supervision: Supervision | None,
    /,
    backends: tuple[str, ...],
    command: str | None,
    model: Path | None,
    levels: tuple[Level, ...],
    judge: Judge,
    cases: tuple[str, ...],
    seed: int,
    thorough: bool,
    exit_first: bool,
    verbose: bool,
    strict: bool,
    known: Path | None,
    base: str | None,
    workers: int | None,
    remote: tuple[str, ...],
    shard: tuple[int, int],
    failures: Path,
    traces: Path | None,
    **files: Path | None,
) -> None:
    """Run the conformance suite on a backend."""
    if backends and command is not None:
        raise click.UsageError("Give --backend or --exec, not both.")
    own = ModelFile.read(model) if model else None
    selected, notes = [] if command is None else [("--exec", command)], []
    for backend in dict.fromkeys(backends or (["optimized"] if command is None else [])):
        names, left_out = with_every_path(backend)
        selected += [("--backend", name) for name in names]
        notes += [f"skipped {reason}" for reason in left_out]
    listed = read_known_failures(known) if known else {}
    settings = Settings(tuple(selected), levels, judge, seed, thorough, cases, shard, listed)
    settings = replace(settings, base=base, exit_first=exit_first)
    if traces is not None:
        settings = replace(settings, traces=str(traces.absolute()))
    if own:
        settings = own.prepare(settings)

    parts = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(file=_past_capture(sys.stderr))
    with Progress(
        *parts,
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=verbose or not console.is_terminal,
    ) as bar:
        task = bar.add_task("checking", total=None)

        def note(result: Result, done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if verbose:
                click.echo(f"[{done}/{total}] {text.logged(result)}", console.file)

        run = run_suite(
            settings,
            workers=workers,
            remote=remote,
            failures=failures,
            progress=note,
            before_debugger=bar.live.stop,
            supervision=supervision,
        )
    run = replace(run, notes=[*notes, *run.notes], strict=strict)
    if own:
        run = own.annotate(run)
    finish(run, suite_report(run), files)
