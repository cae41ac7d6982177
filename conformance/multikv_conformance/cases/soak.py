"""The long run: the life-cycle state machine, until it has judged so many events."""

import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import count, islice
from pathlib import Path

import click

from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.cases.explore import Exploration
from multikv_conformance.cases.features import FEATURES
from multikv_conformance.cases.shrink import shrink
from multikv_conformance.golden.files import case_text, write_atomically
from multikv_conformance.judges.finding import Mismatch
from multikv_conformance.judges.trial import Trial
from multikv_conformance.reports import text
from multikv_conformance.reports.results import Result
from multikv_conformance.reports.terminal import columns

_EXAMPLES, _MOVES = 100, 50


def one_round(backend: str, seed: int, examples: int = _EXAMPLES) -> Result:
    """Its counts are the events and features; a failure comes shrunk."""
    candidate = load_candidate(("--backend", backend))

    def explore() -> Counter[str]:
        exploration = Exploration(candidate, "exact", seed)
        try:
            exploration.life_cycles("allocate", examples, _MOVES)
        except Mismatch as failure:
            if failure.case is None:
                raise
            raise shrink(failure, Trial(failure.case, candidate)) from None
        return exploration.counts

    return Result(backend, candidate.arguments, "generated", "allocate", f"seed-{seed}").of(explore)


@click.command()
@click.option("--events", default=1_000_000, show_default=True)
@click.option("--backend", default="optimized:numba", show_default=True)
@click.option("--seed", default=0, show_default=True, help="Of the first round.")
@click.option("-n", "--workers", default=os.cpu_count() or 1, type=click.IntRange(1))
def soak(events: int, backend: str, seed: int, workers: int) -> None:
    """Judge an allocator on generated events, and count how often each feature was reached."""
    started, counts, seeds = time.perf_counter(), Counter[str](), count(seed)
    with ProcessPoolExecutor(workers) as pool:
        while counts["events"] < events:
            for result in pool.map(one_round, [backend] * workers, islice(seeds, workers)):
                if result.status != "passed":
                    raise SystemExit(_failure(result))
                counts.update(result.counts)
            click.echo(f"{counts['events']:,} events", err=True)
    click.echo(columns([["feature", "events"], *([name, counts[name]] for name in FEATURES)]))
    seconds = time.perf_counter() - started
    click.echo(f"{counts['events']:,} events on {counts['cases']:,} topologies in {seconds:.0f} s")
    if unreached := [name for name in FEATURES if not counts[name]]:
        raise SystemExit(f"never reached: {', '.join(unreached)}")


def _failure(result: Result) -> str:
    if result.reproducer is None:
        return result.reason
    path = Path("failures", f"generated-allocate-{result.name}.json")
    write_atomically(path, case_text(result.reproducer))
    return text.failure(result.replayed_by(str(path)))


if __name__ == "__main__":
    soak()
