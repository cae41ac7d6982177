"""`multikv schema`."""

import click

from multikv_conformance.files import json_text
from multikv_conformance.trace.lines import RECORD
from multikv_contract import Case, Topology
from multikv_contract.formats import json_schema
from multikv_contract.sequences import SequenceCase

_FORMATS: dict[str, type] = {
    "topology": Topology,
    "case": Case,
    "trace": RECORD,
    "sequences": SequenceCase,
}


@click.command()
@click.argument("name", type=click.Choice(list(_FORMATS)))
def schema(name: str) -> None:
    """Print the JSON Schema of a format. That of a trace is for each of its lines."""
    click.echo(json_text(json_schema(_FORMATS[name])))
