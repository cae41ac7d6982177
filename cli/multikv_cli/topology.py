"""`multikv topology`."""

from pathlib import Path
from typing import Any

import click

from multikv_cli.inputs import FILE, config_options, read_input
from multikv_conformance.files import json_text
from multikv_contract.formats import to_json


@click.command()
@click.argument("file", type=FILE)
@config_options
def topology(file: Path, **flags: Any) -> None:
    """Print a model's caches as a topology, for editing.

    FILE is a topology, a config.json or a model's folder.
    """
    click.echo(json_text(to_json(read_input(file, flags).case.topology)))
