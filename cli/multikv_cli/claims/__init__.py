"""`multikv claims`."""

from contextlib import closing
from pathlib import Path

import click

from multikv_cli.claims.files import files_under, marked_lines
from multikv_cli.claims.syntax import claims_in
from multikv_cli.claims.truth import Truth
from multikv_cli.inputs import FILE
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.verdict.finding import Mismatch
from multikv_conformance.verdict.words import printable
from multikv_contract import BadInput


@click.command()
@click.argument("paths", metavar="PATH...", type=FILE, nargs=-1, required=True)
@click.option("--backend", help="Whose answers are the truth.  [default: reference]")
@click.option("--exec", "command", metavar="COMMAND", help="An engine whose answers are the truth.")
@click.pass_context
def claims(
    context: click.Context, paths: tuple[Path, ...], backend: str | None, command: str | None
) -> None:
    """Check the numbers that comments and docs claim.

    \b
        // multikv: qwen-deep num_groups == 3

    A PATH is a file in any language, or a folder, less what git ignores. A stale claim exits with
    1, and so does finding none; a malformed one exits with 2.
    """
    if backend is not None and command is not None:
        raise click.UsageError("Give --backend or --exec, not both.")
    arguments = ("--backend", backend or "reference") if command is None else ("--exec", command)
    lines = [(file, *marked) for file in files_under(paths) for marked in marked_lines(file)]
    held = stale = bad = 0
    with closing(load_candidate(arguments)) as candidate:
        truth = Truth(candidate)
        for file, number, line, next_line in lines:
            try:
                for claim in claims_in(line, next_line, file.suffix):
                    if (value := truth.of(claim, file.parent)) == claim.number:
                        held += 1
                        continue
                    stale += 1
                    both = f"claimed {claim.number}, but {candidate.name} gives {value}"
                    click.echo(printable(f"{file}:{number}: {claim}: {both}"))
            except BadInput as error:
                bad += 1
                click.echo(printable(f"{file}:{number}: {error}"), err=True)
            except Mismatch:
                click.echo(printable(f"{file}:{number}: {candidate.name} has failed"), err=True)
                raise
    if held + stale + bad:
        click.echo(f"claims: {held} true, {stale} stale" + f", {bad} not checked" * bool(bad))
    else:
        click.echo(printable(f"no claim was found in {', '.join(map(str, paths))}"))
    context.exit(2 if bad else 1 if stale or not held else 0)
