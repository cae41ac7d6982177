"""`python -m mutation`."""

import json
import os
import time
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import click

from multikv_contract import LEVELS, Level
from mutation.mutants import ROOT, Mutant
from mutation.subject import Subject
from mutation.survivors import explanations
from mutation.targets import TARGETS, Target, wanted_mutants

LEAST_KILLED = 0.95


@click.command()
@click.argument("target", type=click.Choice(list(TARGETS)))
@click.option("--file", "globs", multiple=True, metavar="GLOB", help="Such as '*/allocate.py'.")
@click.option("--level", "levels", multiple=True, type=click.Choice(LEVELS), help="Only these.")
@click.option("--case", "cases", multiple=True, metavar="GLOB", help="Only these checks.")
@click.option("--sample", type=click.IntRange(1), help="Only so many mutants, picked by their ids.")
@click.option("--seconds", default=float("inf"), help="Of checks, for a mutant at a level.")
@click.option("--again", is_flag=True, help="Only what no run has killed, and no entry explains.")
@click.option(
    "--log", type=click.Path(path_type=Path), default=ROOT / ".nox" / "mutants", help="Folder."
)
def main(
    target: str,
    globs: tuple[str, ...],
    levels: tuple[Level, ...],
    cases: tuple[str, ...],
    sample: int | None,
    seconds: float,
    again: bool,
    log: Path,
) -> None:
    """Mutate TARGET, and list the mutants that the conformance suite does not kill."""
    # Threads do not survive a fork.
    os.environ |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    started, chosen = time.perf_counter(), TARGETS[target]
    chosen = replace(chosen, levels=tuple(x for x in chosen.levels if x in (levels or LEVELS)))
    files = [f for f in chosen.files() if any(fnmatch(f, glob) for glob in globs or ["*"])]
    found = [mutant for file in files for mutant in wanted_mutants(file)]
    mutants = [mutant for mutant in found if not mutant.left_out]
    if not mutants:
        raise click.UsageError(f"No file of {target} matches.")
    picked = set(sorted(mutant.id for mutant in mutants)[:sample])
    click.echo(f"{len(picked)} of {len(mutants)} mutants", err=True)
    mutants = [mutant for mutant in mutants if mutant.id in picked]

    log.mkdir(parents=True, exist_ok=True)
    record = log / f"{target}.jsonl"
    lines = record.read_text().splitlines() if again and record.exists() else []
    record.write_text("".join(f"{line}\n" for line in lines))
    killed = dict(map(json.loads, lines))
    settled = explanations() if again else {}
    _hunt(chosen, [m for m in mutants if m.id not in settled], cases, seconds, killed, record)

    alive = [mutant for mutant in mutants if mutant.id not in killed]
    unexplained = _report(mutants, alive, Counter(mutant.left_out for mutant in found))
    click.echo(f"{time.perf_counter() - started:.0f} s")
    too_few = len(alive) > (1 - LEAST_KILLED) * len(mutants)
    raise SystemExit(1 if unexplained or too_few else 0)


def _hunt(
    target: Target,
    mutants: list[Mutant],
    cases: tuple[str, ...],
    seconds: float,
    killed: dict[str, str],
    record: Path,
) -> None:
    subject = Subject(target.package, target.path)
    from mutation.hunt import Hunt  # after the subject, which must be the first to import

    for level in target.levels:
        alive = [mutant for mutant in mutants if mutant.id not in killed]
        alive = [mutant for mutant in alive if target.reaches(level, mutant.path)]
        if not alive:
            continue
        click.echo(f"{level}: {len(alive)} mutants", err=True)
        paths = {mutant.path for mutant in alive}
        hunt = Hunt(subject, level, paths, cases, slow=target.path == "interpreter")
        for mutant in alive:
            if case := hunt.killer(mutant, seconds):
                killed[mutant.id] = case
                with record.open("a") as file:
                    file.write(json.dumps([mutant.id, case]) + "\n")


def _report(mutants: list[Mutant], alive: list[Mutant], left_out: Counter[str]) -> int:
    """Prints the unexplained survivors and the totals. Returns how many those are."""
    known = explanations()
    fates = Counter(known[m.id].verdict if m.id in known else "unexplained" for m in alive)
    for mutant in alive:
        if mutant.id not in known:
            place = f"{Path(mutant.path).name}:{mutant.lines[0]} {mutant.function}"
            click.echo(f"{mutant.id} {place}: {mutant.change}")
    for label, wanted in (("all", (True, False)), ("removing no code", (False,))):
        total, left = (sum(m.removes_code in wanted for m in some) for some in (mutants, alive))
        if total:
            click.echo(f"{label}: {total - left} of {total} killed, {1 - left / total:.1%}")
    click.echo(f"survivors: {dict(fates)}")
    click.echo(f"left out: { ({why: count for why, count in left_out.items() if why}) }")
    return fates["unexplained"]


if __name__ == "__main__":
    main()
