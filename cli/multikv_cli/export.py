"""`multikv export`."""

from pathlib import Path

import click

from multikv_cli.inputs import FILE
from multikv_conformance.verdict.words import printable
from multikv_models.checkpoints import CHECKPOINTS
from multikv_models.miniatures import MINIATURES

_NAMES = [*MINIATURES, *CHECKPOINTS]


@click.command(epilog=f"The miniatures are {', '.join(_NAMES)}.")
@click.argument("miniature", type=click.Choice(_NAMES), metavar="MINIATURE")
@click.argument("folder", type=FILE, required=False)
def export(miniature: str, folder: Path | None) -> None:
    """Write a miniature's config, weights, inputs, layer outputs and logits.

    FOLDER is by default the miniature's name. One whose name ends in -checkpoint has the tensor
    names and config keys of the published model, and no layer outputs.
    """
    from multikv_conformance.golden.export import export as export_files
    from multikv_conformance.golden.export import export_checkpoint
    from multikv_conformance.judges.forward import TOLERANCE

    folder = folder or Path(miniature)
    if miniature in CHECKPOINTS:
        paths = export_checkpoint(CHECKPOINTS[miniature], folder, TOLERANCE)
    else:
        paths = export_files(MINIATURES[miniature], folder, TOLERANCE)
    for path in paths:
        click.echo(printable(str(path)))
