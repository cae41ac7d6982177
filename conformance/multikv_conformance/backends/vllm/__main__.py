"""`python -m multikv_conformance.backends.vllm`: runs the survey."""

from pathlib import Path

import click

from multikv_conformance.backends.vllm.survey import survey
from multikv_conformance.judges.trial import Judge
from multikv_conformance.reports.terminal import suite_report
from multikv_contract import BadInput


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
    raise SystemExit(0 if run.passed else 1)


if __name__ == "__main__":
    main()
