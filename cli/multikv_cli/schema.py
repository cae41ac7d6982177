"""`multikv schema`."""

import click

from multikv_conformance.golden.files import json_text
from multikv_contract import Case, Topology
from multikv_contract.formats import json_schema

_FORMATS: dict[str, type] = {"topology": Topology, "case": Case}


@click.command()
@click.argument("name", type=click.Choice(list(_FORMATS)))
def schema(name: str) -> None:
    """Print the JSON Schema of a format."""
    click.echo(json_text(json_schema(_FORMATS[name])))
