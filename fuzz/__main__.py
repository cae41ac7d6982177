"""`python -m fuzz`."""

import faulthandler
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

import click
from hypothesis import HealthCheck, Phase, given, seed, settings, strategies

from fuzz.readers import READERS, Reader

_HANG_CPU_SECONDS = 60
_EXAMPLES = 100


class Hang(BaseException):
    """No `Exception`, which a judge would report as the backend's."""


@click.command()
@click.argument("readers", nargs=-1, type=click.Choice(list(READERS)))
@click.option("--seconds", default=600.0, show_default=True, help="For each reader.")
@click.option("--seed", "first", type=int, help="Of the first round.  [default: the time]")
def main(readers: tuple[str, ...], seconds: float, first: int | None) -> None:
    """Feed spoilt input to the readers, by default all, until one crashes or hangs."""
    faulthandler.enable()
    signal.signal(signal.SIGPROF, _hang)
    for name in readers or READERS:
        started, cpu, outcomes = time.monotonic(), time.process_time(), Counter[str]()
        number = int(time.time()) if first is None else first
        with tempfile.TemporaryDirectory() as folder:
            while time.monotonic() - started < seconds:
                try:
                    _round(READERS[name], number, Path(folder), outcomes)
                except BaseException as error:
                    error.add_note(f"again: python -m fuzz {name} --seed {number} --seconds 1")
                    raise
                number += 1
        spent = f"{time.monotonic() - started:.0f} s ({time.process_time() - cpu:.0f} s of CPU)"
        click.echo(f"{name}: {outcomes.total():,} inputs in {spent}, no crash and no hang")
        for outcome, count in sorted(outcomes.items()):
            click.echo(f"  {count:7,}  {outcome}")


def _round(reader: Reader, number: int, folder: Path, outcomes: Counter[str]) -> None:
    @seed(number)
    @settings(
        max_examples=_EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategies.randoms(note_method_calls=True))
    def read(random: Random) -> None:
        signal.setitimer(signal.ITIMER_PROF, _HANG_CPU_SECONDS)
        try:
            outcomes[reader(random, folder)] += 1
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    read()


def _hang(*_: object) -> None:
    raise Hang(f"one input took over {_HANG_CPU_SECONDS} s of CPU")


if __name__ == "__main__":
    main()
