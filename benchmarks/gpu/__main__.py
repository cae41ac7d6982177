"""`python -m benchmarks.gpu`."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from threading import Lock

import click
from gpu.shard import shard

from benchmarks import ROOT, figures
from benchmarks.gpu.cases import KINDS, cases
from benchmarks.gpu.line import HEADINGS, Line
from benchmarks.gpu.workers import measure_all
from multikv_contract import BadInput
from multikv_optimized.paths import obstacle

PAGE = ROOT / "docs" / "gpu.md"


def markdown(source: str, lines: Sequence[Line], total: int) -> str:
    skips = Counter(pair for line in lines for pair in line.skipped.items())
    remarks = [f"{line.case.work}: {words}." for line in lines for words in line.failures]
    remarks += [f"Skipped {side} in {n} of the lines: {why}." for (side, why), n in skips.items()]
    table = figures.table(HEADINGS, map(Line.cells, lines))
    return "\n\n".join([source, table, *remarks, verdict(lines, total)])


def verdict(lines: Sequence[Line], total: int) -> str:
    failed = sum(bool(line.failures) for line in lines)
    word = "passed, with gaps" if any(line.skipped for line in lines) else "passed"
    word = "failed" if failed else "unfinished" if len(lines) < total else word
    text = f"{word}: {len(lines) - failed} passed and {failed} failed, of {total} lines"
    met = [one for line in lines for one in line.targets.values()]
    return text + f"; {sum(met)} of {len(met)} targets met" * bool(met)


def _save(path: Path | None, text: str) -> None:
    if path:
        from multikv_conformance.files import write_atomically  # it needs pydantic

        write_atomically(path, text + "\n")


@click.command()
@click.argument("kinds", nargs=-1, type=click.Choice(KINDS))
@click.option("--check", is_flag=True, help="Only compile, and check the results.")
@click.option("--rehearse", is_flag=True, help="Check tiny sizes in Triton's interpreter.")
@click.option("-n", "--workers", type=click.IntRange(1, 64), default=1, help="For a check.")
@click.option("--shard", "part", type=shard, default="1/1", metavar="I/N", help="One part of N.")
@click.option("--save", type=click.Path(dir_okay=False, path_type=Path), help="After each line.")
@click.option("--write", is_flag=True, help="Put the figures in docs/gpu.md.")
def main(
    kinds: tuple[str, ...],
    check: bool,
    rehearse: bool,
    workers: int,
    part: slice,
    save: Path | None,
    write: bool,
) -> None:
    """Time the Triton kernels on the GPU, beside their peers.

    Exits with 1 if a side fails or gives a wrong result. A missed target is only reported.
    """
    timed, every = not (check or rehearse), cases(tiny=rehearse)
    chosen = [case for case in every if case.kind in (kinds or KINDS)][part]
    if timed and workers > 1:
        raise click.UsageError("timing needs the GPU alone, so --workers needs --check")
    if write and (not timed or len(chosen) < len(every)):
        raise click.UsageError("--write replaces every figure, so it must time every line")
    if not chosen:
        raise click.UsageError("--shard leaves no line")
    if rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if reason := obstacle("interpreter" if rehearse else "cuda"):
        raise click.ClickException(reason + "; --rehearse needs no GPU" * (not rehearse))
    machine = figures.hardware("cpu" if rehearse else "cuda")
    source = f"{'Measured' if timed else 'Checked, and not timed,'} on {machine}."
    lines: list[Line] = []
    lock = Lock()

    def text() -> str:
        ordered = sorted(lines, key=lambda line: [c.work for c in chosen].index(line.case.work))
        return markdown(source, ordered, len(chosen))

    def keep(line: Line) -> None:
        with lock:
            lines.append(line)
            click.echo("\n    ".join([" | ".join(line.cells()), *line.failures]))
            _save(save, text())

    try:
        _save(save, text())
        click.echo(f"{source}\n{' | '.join(HEADINGS)}")
        measure_all(chosen, "interpreter" if rehearse else "cuda", workers, keep, timed=timed)
    except BadInput as error:
        raise click.ClickException(str(error)) from None
    click.echo("\n".join(text().split("\n\n")[2:]))
    if any(line.failures for line in lines):
        raise SystemExit(1)
    if write:
        figures.write("cuda", text(), PAGE)


if __name__ == "__main__":
    main()
