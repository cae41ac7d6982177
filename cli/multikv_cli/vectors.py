"""`multikv vectors`."""

import json
from contextlib import closing
from pathlib import Path

import click

from multikv_cli.inputs import FILE
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.files import write_atomically
from multikv_conformance.verdict.words import printable
from multikv_contract import BadInput


@click.command()
@click.argument("file", type=FILE)
@click.option(
    "--exec",
    "command",
    metavar="COMMAND",
    help="Only this engine's policies and layouts, and inside its limits.",
)
def vectors(file: Path, command: str | None) -> None:
    """Write the plan and index cases, with the reference's answers, for a project's own tests.

    FILE gets one JSON object on each line. The C++ kit replays it without Python.
    """
    from multikv_conformance.suite.vectors import vectors_for

    arguments = ("--backend", "reference") if command is None else ("--exec", command)
    with closing(load_candidate(arguments)) as candidate:
        if not {"plan", "index"} & {*candidate.levels}:
            raise BadInput("the engine has neither the plan nor the index level", "--exec")
        lines = [json.dumps(each, separators=(",", ":")) + "\n" for each in vectors_for(candidate)]
    if not lines:
        raise BadInput("none of the engine's policies has one right plan to export", "--exec")
    write_atomically(file, "".join(lines))
    click.echo(printable(f"{file}: {len(lines)} vectors"), err=True)
