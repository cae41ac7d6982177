"""The long run: generated life cycles or workloads, until so many have been judged."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count, islice
from pathlib import Path

import click

from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.cases.features import FEATURES
from multikv_conformance.cases.workloads import STYLES, TIERED
from multikv_conformance.reports import text
from multikv_conformance.reports.terminal import columns
from multikv_conformance.runner.check import Check, saved
from multikv_conformance.runner.explore import Exploration
from multikv_conformance.verdict.behaviours import BEHAVIOURS
from multikv_conformance.verdict.finding import Notes
from multikv_conformance.verdict.results import Result
from multikv_models.miniatures import MINIATURES

_EXAMPLES, _MOVES = 100, 50
_SHALLOW = [miniature.topology for miniature in MINIATURES.values() if not miniature.deep]


def one_round(backend: str, seed: int, *, workloads: bool = False) -> Result:
    """Every third round of workloads runs on a miniature's topology. A failure comes shrunk."""
    candidate = load_candidate(("--backend", backend))
    exploration = Exploration(candidate, "exact", seed)
    run = partial(exploration.life_cycles, "allocate", _EXAMPLES, _MOVES)
    if workloads:
        topology = None if seed % 3 else _SHALLOW[seed // 3 % len(_SHALLOW)]
        run = partial(exploration.workloads, _EXAMPLES, topology, (*STYLES, TIERED))
    return Check(candidate, "generated", "allocate", f"seed-{seed}", run).result("exact")


@click.command()
@click.option("--events", default=1_000_000, show_default=True)
@click.option("--steps", type=click.IntRange(1), help="Run workloads for so many steps instead.")
@click.option("--backend", default="optimized:numba", show_default=True)
@click.option("--seed", default=0, show_default=True, help="Of the first round.")
@click.option("-n", "--workers", default=os.cpu_count() or 1, type=click.IntRange(1))
def soak(events: int, steps: int | None, backend: str, seed: int, workers: int) -> None:
    """Judge the allocate level on generated cases, and count how often each feature was reached."""
    started, notes, seeds = time.perf_counter(), Notes(), count(seed)
    unit, features = ("steps", BEHAVIOURS) if steps else ("events", FEATURES)
    with ProcessPoolExecutor(workers) as pool:
        while notes.seen[unit] < (steps or events):
            run = partial(one_round, backend, workloads=bool(steps))
            for result in pool.map(run, islice(seeds, 2 * workers)):
                if result.status != "passed":
                    result = saved(
                        result, Path("failures", f"generated-allocate-{result.name}.json")
                    )
                    raise SystemExit(text.failure(result) if result.finding else result.reason)
                notes.add(result.notes)
            click.echo(f"{notes.seen[unit]:,} {unit}", err=True)
    rows = [[name, notes.seen[name]] for name in features]
    rows += [[f"cases skipped: {reason}", times] for reason, times in notes.skipped.most_common()]
    click.echo(columns([["feature", "times"], *rows]))
    seconds = time.perf_counter() - started
    click.echo(f"{notes.seen[unit]:,} {unit} in {notes.seen['cases']:,} cases, {seconds:.0f} s")
    if not steps and (unreached := [name for name in features if not notes.seen[name]]):
        raise SystemExit(f"never reached: {', '.join(unreached)}")


if __name__ == "__main__":
    soak()
