"""`python -m mutation`."""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from fnmatch import fnmatch
from multiprocessing import get_context
from pathlib import Path

import click

from multikv_contract import LEVELS, Level
from mutation import report
from mutation.mutants import ROOT
from mutation.record import hunt_into, read_kills
from mutation.survivors import explanations
from mutation.targets import HOST_TARGETS, TARGETS, wanted_mutants


@click.command()
@click.argument("names", metavar="[TARGET]...", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--file", "globs", multiple=True, metavar="GLOB", help="Such as '*/allocate.py'.")
@click.option("--level", "levels", multiple=True, type=click.Choice(LEVELS), help="Only these.")
@click.option("--case", "cases", multiple=True, metavar="GLOB", help="Only these checks.")
@click.option("--sample", type=click.IntRange(1), help="Only so many mutants, picked by their ids.")
@click.option("--seconds", default=float("inf"), help="Of checks, for a mutant at a level.")
@click.option("--again", is_flag=True, help="Only what no run has killed, and no entry explains.")
@click.option("--write", is_flag=True, help="Put the table into docs/mutation.md.")
@click.option(
    "--log", type=click.Path(path_type=Path), default=ROOT / ".nox" / "mutants", help="Folder."
)
def main(
    names: tuple[str, ...],
    globs: tuple[str, ...],
    levels: tuple[Level, ...],
    cases: tuple[str, ...],
    sample: int | None,
    seconds: float,
    again: bool,
    write: bool,
    log: Path,
) -> None:
    """Mutate each TARGET, or the host code, and list what the conformance suite does not kill."""
    # Threads do not survive a fork.
    os.environ |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    log.mkdir(parents=True, exist_ok=True)
    tallies = []
    for name in names or HOST_TARGETS:
        target, record = TARGETS[name], log / f"{name}.jsonl"
        wanted = tuple(level for level in target.levels if level in (levels or LEVELS))
        target = replace(target, levels=wanted, cases=cases or target.cases)
        files = [f for f in target.files() if any(fnmatch(f, glob) for glob in globs or ["*"])]
        found = [mutant for file in files for mutant in wanted_mutants(file)]
        picked = set(sorted(m.id for m in found if not m.left_out)[:sample])
        if not picked:
            continue
        if not again or not record.exists():
            record.write_text("")
        settled = read_kills(record).keys() | (explanations() if again else {})
        if mutants := [m for m in found if m.id in picked and m.id not in settled]:
            click.echo(f"{name}: {len(mutants)} mutants", err=True)
            # A subject must be the first to import its package, so each has a new process.
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                process.submit(hunt_into, record, target, mutants, seconds).result()
        tallies.append(report.Tally.of(name, found, picked, read_kills(record)))
    if not tallies:
        raise click.UsageError("No file of these targets matches.")
    click.echo("\n".join([*report.unexplained(tallies), report.table(tallies)]))
    if write:
        report.write(tallies)
    raise SystemExit(0 if report.passes(tallies) else 1)


if __name__ == "__main__":
    main()
