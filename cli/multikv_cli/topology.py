"""`multikv topology`."""

from typing import Any

import click

from multikv_cli.inputs import MODEL, config_options, read_input
from multikv_cli.launch.line import LaunchCommand
from multikv_conformance.files import json_text
from multikv_contract.formats import to_json


@click.command(cls=LaunchCommand)
@click.argument("file", type=MODEL)
@config_options
def topology(file: str, **flags: Any) -> None:
    """Print a model's caches as a topology, for editing.

    FILE is a topology, a config.json, a model's folder or a hub id.
    """
    click.echo(json_text(to_json(read_input(file, flags).case.topology)))
    if flags["ignored"]:
        click.echo(f"ignored: {' '.join(flags['ignored'])}", err=True)
