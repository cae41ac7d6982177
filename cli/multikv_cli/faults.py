"""`multikv faults`."""

import os
import platform
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import repeat
from multiprocessing import active_children, get_context
from pathlib import Path

import click

from multikv_cli.inputs import FILE
from multikv_conformance.faults import FAULTS, find_fault, report
from multikv_conformance.faults.listing import Fault
from multikv_conformance.faults.matrix import Catch, catch
from multikv_conformance.files import write_atomically
from multikv_conformance.interrupts import end_at_exit, held_interrupts
from multikv_conformance.machine import require_packages


@click.command()
@click.argument("names", metavar="[FAULT]...", nargs=-1)
@click.option(
    "--exec",
    "command",
    metavar="COMMAND",
    help="Such as 'multikv serve'. It is given --backend fault:ID.",
)
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, help="Of the generated cases.")
@click.option("-n", "--workers", type=click.IntRange(0, 61), default=0, help="Further processes.")
@click.option("--findings", is_flag=True, help="Also print what the suite says about each.")
@click.option("--markdown", type=FILE, help="Write the matrix as a page.")
def faults(
    names: tuple[str, ...],
    command: str | None,
    seed: int,
    workers: int,
    findings: bool,
    markdown: Path | None,
) -> None:
    """Run the suite on known faults, such as F08, and show what catches each."""
    chosen = list(dict.fromkeys(find_fault(name, "FAULT") for name in names or FAULTS))
    require_packages("torch", "transformers")  # or a fault would count as missed
    arguments = [
        ("--backend", f"fault:{fault.id}")
        if command is None
        else ("--exec", f"{command} --backend fault:{fault.id}")
        for fault in chosen
    ]
    os.environ.setdefault("NUMBA_NUM_THREADS", "1")
    catches = _catches(chosen, arguments, seed, workers)
    parts = [report.finding(each) for each in catches if findings or each.trouble]
    click.echo("\n\n".join([*parts, report.table(catches), report.verdict(catches)]))
    if markdown is not None:
        machine = f"{os.cpu_count()} {platform.machine()} cores"
        write_atomically(markdown, report.page(catches, machine))
    raise SystemExit(1 if any(each.trouble for each in catches) else 0)


def _catches(
    chosen: list[Fault], arguments: list[tuple[str, str]], seed: int, workers: int
) -> list[Catch]:
    if not workers:
        return list(map(catch, chosen, arguments, repeat(seed)))
    # The workers must not take a user's queue.py for Python's; their engines may.
    os.environ["PYTHONSAFEPATH"] = "1"
    pool = ProcessPoolExecutor(workers, get_context("spawn"), os.unsetenv, ("PYTHONSAFEPATH",))
    with ExitStack() as stack, pool:
        stack.callback(os.environ.pop, "PYTHONSAFEPATH")
        with held_interrupts():
            coming = pool.map(catch, chosen, arguments, repeat(seed))
            stack.callback(end_at_exit(child.pid for child in active_children() if child.pid))
        return list(coming)
