"""`multikv kit`."""

import os
from pathlib import Path

import click

import multikv_conformance


@click.command()
def kit() -> None:
    """Print the folder of the C++ kit.

    Give it to CMake as multikv_DIR, or copy it into your project. The headers are in include/.
    """
    click.echo(os.fsencode(Path(multikv_conformance.__file__).with_name("kit")))
