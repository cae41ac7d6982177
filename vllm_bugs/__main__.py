"""`python -m vllm_bugs RELEASE [NUMBER]...`"""

import tempfile
from pathlib import Path

import click

from multikv_conformance.files import write_atomically
from multikv_contract import BadInput
from vllm_bugs.attempt import attempt
from vllm_bugs.listing import link_copy, put_back, read_bugs
from vllm_bugs.page import page, row

_PAGE = Path(__file__).parents[1] / "docs" / "vllm-bugs.md"


@click.command()
@click.argument("release", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("numbers", nargs=-1, type=int)
@click.option("--seeds", type=click.IntRange(1), default=1, help="Run each with so many seeds.")
@click.option("--write", is_flag=True, help="Write docs/vllm-bugs.md. It needs all the bugs.")
def main(release: Path, numbers: tuple[int, ...], seeds: int, write: bool) -> None:
    """Put each bug back into a copy of the vLLM in RELEASE, and see whether the suite fails."""
    bugs, results, troubles = read_bugs(), {}, []
    if (unknown := set(numbers) - set(bugs)) or (write and numbers):
        cause = f"{min(unknown)} is not on the list" if unknown else "--write takes no NUMBER"
        raise click.UsageError(cause)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "vllm")
        link_copy(release.resolve(), copy)
        for seed in range(0 if numbers else seeds):
            if failure := attempt(copy, seed).failure:
                raise SystemExit(f"vLLM fails with no bug put back:\n{failure}")
        for bug in map(bugs.__getitem__, numbers or bugs):
            try:
                with put_back(bug, copy):
                    tried = [attempt(copy, seed) for seed in range(1 if bug.excuse else seeds)]
            except BadInput as error:
                raise click.UsageError(str(error)) from None
            results[bug] = tried
            click.echo(f"{bug.number}: caught, rule, seconds: {', '.join(row(bug, tried))}")
            click.echo(next((f"{each.failure}\n" for each in tried if each.failure), ""))
            if not bug.excuse and not all(each.replays for each in tried):
                troubles.append(str(bug.number))
    if write:
        write_atomically(_PAGE, page(results))
    if troubles:
        raise SystemExit(f"missed, or did not replay: {', '.join(troubles)}")


if __name__ == "__main__":
    main()
