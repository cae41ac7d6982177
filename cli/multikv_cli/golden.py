"""`multikv golden check` and `multikv golden update`."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from multikv_cli.inputs import FILE
from multikv_cli.reporting import STRICT, finish, report_files
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.golden.run import check_files
from multikv_conformance.golden.update import update as update_files
from multikv_conformance.interrupts import Supervision
from multikv_conformance.reports.terminal import suite_report
from multikv_conformance.runner.journal import Journal
from multikv_conformance.verdict.words import listed, printable


@click.group()
def golden() -> None:
    """Check a backend against golden files, or record them."""


@golden.command()
@click.argument("paths", nargs=-1, required=True, type=FILE)
@click.option("--backend", help="[default: optimized]")
@click.option("--exec", "command", metavar="COMMAND", help="An engine that speaks the protocol.")
@STRICT
@report_files
@click.pass_obj
def check(
    supervision: Supervision | None,
    /,
    paths: tuple[Path, ...],
    backend: str | None,
    command: str | None,
    strict: bool,
    **files: Path | None,
) -> None:
    """Compare a backend's answers with those in golden files, or in folders of them."""
    if backend is not None and command is not None:
        raise click.UsageError("Give --backend or --exec, not both.")
    arguments = ("--backend", backend or "optimized") if command is None else ("--exec", command)
    with (
        closing(Journal(supervision, timed=command is None)) as journal,
        journal.loaded(partial(load_candidate, arguments)) as candidate,
    ):
        run = check_files(paths, candidate, journal)
    run = replace(run, strict=strict, seconds=run.seconds + journal.seconds)
    finish(run, suite_report(run, tables=False), files)


@golden.command()
@click.argument("paths", nargs=-1, required=True, type=FILE)
@click.option("--force", is_flag=True, help="Also replace values that came from another source.")
def update(paths: tuple[Path, ...], force: bool) -> None:
    """Replace the expected values in golden files with the reference's."""
    totals = Counter(dict.fromkeys(("updated", "unchanged", "kept"), 0))
    for place, fate, details in update_files(paths, force=force):
        totals[fate] += 1
        if fate != "unchanged":
            lines = [f"{place}: {fate}", *(f"  {detail}" for detail in listed(details))]
            click.echo("\n".join(map(printable, lines)))
    click.echo(", ".join(f"{count} {fate}" for fate, count in totals.items()))
