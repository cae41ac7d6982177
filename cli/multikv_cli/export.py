"""`multikv export`."""

from pathlib import Path

import click

from multikv_cli.inputs import FILE
from multikv_conformance.verdict.words import printable
from multikv_models.miniatures import MINIATURES


@click.command(epilog=f"The miniatures are {', '.join(MINIATURES)}.")
@click.argument("miniature", type=click.Choice(list(MINIATURES)), metavar="MINIATURE")
@click.argument("folder", type=FILE, required=False)
def export(miniature: str, folder: Path | None) -> None:
    """Write a miniature's config, weights, inputs, layer outputs and logits.

    FOLDER is by default the miniature's name.
    """
    from multikv_conformance.golden.export import export as export_files
    from multikv_conformance.judges.forward import TOLERANCE

    for path in export_files(MINIATURES[miniature], folder or Path(miniature), TOLERANCE):
        click.echo(printable(str(path)))
