"""`python -m vllm_bugs RELEASE [NUMBER]...`"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from multikv_conformance.files import write_atomically
from multikv_contract import BadInput
from vllm_bugs.attempt import Attempt, attempts
from vllm_bugs.listing import Bug, copy_with, read_bugs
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

    def tried(bug: Bug | None, seeds: Sequence[int]) -> list[Attempt]:
        with copy_with(release.resolve(), bug) as copy:
            return attempts(copy, seeds, bug.nearest_checks if bug else "*")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        plain = [pool.submit(tried, None, [seed]) for seed in range(0 if numbers else seeds)]
        chosen = [bugs[number] for number in numbers or bugs]
        runs = {bug: pool.submit(tried, bug, range(1 if bug.excuse else seeds)) for bug in chosen}
        try:
            for run in plain:
                if failure := run.result()[0].failure:
                    raise SystemExit(f"vLLM fails with no bug put back:\n{failure}")
            for bug, run in runs.items():
                results[bug] = run.result()
                click.echo(f"{bug.number}: caught, rule, time: {', '.join(row(bug, results[bug]))}")
                click.echo(next((f"{each.failure}\n" for each in results[bug] if each.failure), ""))
                if not bug.excuse and not all(each.replays for each in results[bug]):
                    troubles.append(str(bug.number))
        except BadInput as error:
            raise click.UsageError(str(error)) from None
        finally:
            pool.shutdown(cancel_futures=True)
    if write:
        write_atomically(_PAGE, page(results))
    if troubles:
        raise SystemExit(f"missed, or did not replay: {', '.join(troubles)}")


if __name__ == "__main__":
    main()
