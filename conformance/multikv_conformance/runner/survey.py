"""What `multikv check` leaves out for vLLM: many more generated cases, and the reproducers."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.backends.vllm import Strict, VllmBackend
from multikv_conformance.backends.vllm.known import IN_KERNELS, KINDS, REPRODUCERS
from multikv_conformance.reports.terminal import suite_report
from multikv_conformance.runner.check import Check, saved
from multikv_conformance.runner.explore import Exploration
from multikv_conformance.runner.planned import Judge
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.results import Result, Run
from multikv_conformance.verdict.standing import exit_status
from multikv_contract import BadInput, Case, Level
from multikv_contract.formats import read_cases

_ARGUMENTS = ("--backend", "vllm")
_MOVES = 25


def survey(topologies: int, life_cycles: int, judge: Judge, seed: int, failures: Path) -> Run:
    """Every generated case has the policy `vllm`. A new failure is saved under `failures`."""
    started, backend = time.perf_counter(), VllmBackend()
    backend.policies = ("vllm",)
    candidate = Candidate(Completed(backend, "vllm"), _ARGUMENTS)
    exploration = Exploration(candidate, judge, seed)
    plans = partial(exploration.plans, "plan", topologies)
    lives = partial(exploration.life_cycles, "allocate", life_cycles, _MOVES)
    checks = [
        Check(candidate, "generated", "plan", "survey", plans),
        Check(candidate, "generated", "allocate", "survey", lives),
    ]
    results = [saved(c.result(judge), failures / f"vllm-{c.level}.json") for c in checks]
    notes = [f"generated/{r.level}: {r.notes.seen['cases']:,} cases judged" for r in results]
    results += [reproduce(kind) for kind in KINDS]
    return Run(results, {"seed": str(seed), "judge": judge}, notes, time.perf_counter() - started)


def level_of(kind: str, case: Case) -> Level:
    return "store" if kind in IN_KERNELS else "allocate" if case.events or case.workload else "plan"


def reproduce(kind: str) -> Result:
    """A known failure, or a fixed one if its reproducer passes."""
    (case,) = read_cases(REPRODUCERS / f"{kind}.json").values()
    candidate = Candidate(Completed(Strict(), "vllm"), _ARGUMENTS)
    level = level_of(kind, case)
    trial = Trial(case, candidate, "invariants" if case.expect is None else "exact")
    check = Check(candidate, "reproducers", level, kind, partial(trial.run, level))
    result = check.result(trial.judge, shrinks=False)
    if result.status == "skipped":
        return result
    return replace(result, status="known" if result.finding else "fixed", reason=KINDS[kind])


@click.command()
@click.option("--topologies", type=click.IntRange(1), default=2000, show_default=True)
@click.option("--life-cycles", type=click.IntRange(1), default=200, show_default=True)
@click.option("--judge", type=click.Choice(["exact", "invariants"]), default="exact")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0)
@click.option("--failures", type=click.Path(file_okay=False, path_type=Path), default="failures")
def main(topologies: int, life_cycles: int, judge: Judge, seed: int, failures: Path) -> None:
    """Judge vLLM on generated cases, and replay the reproducers of its known failures."""
    try:
        run = survey(topologies, life_cycles, judge, seed, failures)
    except BadInput as error:
        raise click.UsageError(error.cause) from None
    click.echo(suite_report(run))
    raise SystemExit(exit_status(run))
