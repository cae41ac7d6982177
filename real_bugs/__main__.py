"""`python -m real_bugs ENGINE SOURCE [NUMBER]...`"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import click

from multikv_conformance.files import write_atomically
from multikv_contract import BadInput
from real_bugs.attempt import Attempt
from real_bugs.engines import ENGINES
from real_bugs.listing import Bug, read_bugs
from real_bugs.page import outcome, page


@click.command()
@click.argument("name", metavar="ENGINE", type=click.Choice(list(ENGINES)))
@click.argument("source", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("numbers", nargs=-1, type=int)
@click.option("--seeds", type=click.IntRange(1), default=1, help="Run each with so many seeds.")
@click.option("--write", is_flag=True, help="Write the engine's page. It needs all the bugs.")
def main(name: str, source: Path, numbers: tuple[int, ...], seeds: int, write: bool) -> None:
    """Put each bug of ENGINE back into a copy of SOURCE, and see whether the suite fails."""
    engine, bugs, results, missed = ENGINES[name], read_bugs(name), {}, []
    if not bugs:
        raise click.UsageError(f"real_bugs/{name}.jsonl lists no bug")
    if (unknown := set(numbers) - set(bugs)) or (write and numbers):
        cause = f"{min(unknown)} is not on the list" if unknown else "--write takes no NUMBER"
        raise click.UsageError(cause)

    def tried(bug: Bug | None, seeds: Sequence[int]) -> list[Attempt]:
        with engine.copy(source.resolve(), bug) as copy:
            return engine.attempts(copy, seeds, bug)

    chosen = [bugs[number] for number in numbers or bugs]
    with ThreadPoolExecutor(engine.at_once) as pool:
        try:
            for bug in chosen:  # a source that does not fit is refused before the long runs
                bug.edited(source)
            plain = [pool.submit(tried, None, [seed]) for seed in range(0 if numbers else seeds)]
            runs = {
                bug: pool.submit(tried, bug, range(1 if bug.excuse else seeds)) for bug in chosen
            }
            for run in plain:
                if failure := run.result()[0].failure:
                    raise SystemExit(f"{engine.title} fails with no bug put back:\n{failure}")
            for bug, run in runs.items():
                attempts = results[bug] = run.result()
                words = [*outcome(attempts), f"{median(each.seconds for each in attempts):.0f}"]
                click.echo(f"{bug.number}: caught, rule, time: {', '.join(words)}")
                click.echo(next((f"{each.failure}\n" for each in attempts if each.failure), ""))
                if not bug.excuse and not all(each.caught for each in attempts):
                    missed.append(str(bug.number))
        except BadInput as error:
            raise click.UsageError(str(error)) from None
        finally:
            pool.shutdown(cancel_futures=True)
    if write:
        write_atomically(engine.page, page(engine, results))
    if missed:
        raise SystemExit(f"missed, or did not replay: {', '.join(missed)}")


if __name__ == "__main__":
    main()
