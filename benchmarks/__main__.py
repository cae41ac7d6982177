"""`python -m benchmarks`."""

import subprocess
import sys
from collections.abc import Callable, Iterator

import click
import torch

from benchmarks import ROOT, bookkeeping, figures, miniatures, paged, recurrent, shares, traffic
from benchmarks.gpu.__main__ import main as time_on_gpu
from benchmarks.gpu.cases import KINDS
from benchmarks.shares import Profile
from benchmarks.timing import Disagreement, Line, Skipped
from multikv_contract import Backend, Unsupported
from multikv_optimized import OptimizedBackend, available_paths

GROUPS: dict[str, Callable[[Backend], Iterator[Line | Profile]]] = {
    "plan": bookkeeping.plan,
    "find": bookkeeping.find,
    "allocate": bookkeeping.allocate,
    "decode": paged.decode,
    "rows": paged.rows,
    "delta": recurrent.delta,
    "miniatures": miniatures.decode,
    "traffic": traffic.traffic,
}
_WIDTHS = (66, 10, 26, 24, 14, 0)


def _show(cells: list[str] | tuple[str, ...]) -> None:
    click.echo(" ".join(map(str.ljust, cells, _WIDTHS)).rstrip())


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(list(GROUPS)))
@click.option("--test", is_flag=True, help="First run the kernels' tests, and stop if they fail.")
@click.option("--write", is_flag=True, help="Put the figures in the docs.")
def main(groups: tuple[str, ...], test: bool, write: bool) -> None:
    """Time the optimized backend beside its peers, on the GPU if there is one.

    Exits with 1 if ours and a peer disagree. A missed target is only reported.
    """
    if write and groups:
        raise click.UsageError("--write replaces every figure, so it takes no groups")
    if test and subprocess.call([sys.executable, "-m", "pytest", "-q", "tests/kernels"], cwd=ROOT):
        raise click.ClickException("the kernels' tests failed")
    if available_paths()["interpreter"] is None:
        OptimizedBackend("interpreter")  # before a peer imports triton
    backend = OptimizedBackend()
    if backend.path == "cuda":
        kinds = [group for group in groups if group in KINDS]
        if kinds or not groups:
            time_on_gpu([*kinds, *["--write"] * write], standalone_mode=False)
        if not (groups := tuple(group for group in groups if group not in kinds)):
            return
    elif backend.path != "numba":
        raise click.ClickException("there is neither a GPU nor numba")
    torch.manual_seed(0)
    click.echo(figures.hardware(backend.device))
    _show(figures.HEADINGS)
    results, skipped = [], []
    for group in groups or GROUPS:
        try:
            for result in GROUPS[group](backend):
                results.append(result)
                if isinstance(result, Line):
                    _show(result.cells())
                else:
                    named = zip(shares.HEADINGS[1:], result.cells()[1:], strict=True)
                    click.echo("    " + "; ".join(map(" ".join, named)))
        except (Skipped, Unsupported) as reason:
            skipped.append(f"Skipped `{group}`: {reason}.")
            click.echo(skipped[-1])
        except Disagreement as error:
            raise click.ClickException(str(error)) from None
    if write:
        figures.write(backend.device, figures.markdown(backend.device, results, skipped))


if __name__ == "__main__":
    main()
