"""`python -m gpu.standin`: runs the suite on the stand-in, and compiles what it has launched."""

import os
from collections.abc import Iterable
from functools import partial
from itertools import takewhile

import click

from multikv_conformance.machine import require_packages
from multikv_conformance.reports.terminal import suite_report
from multikv_conformance.suite.run import run_suite
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.results import Result
from multikv_conformance.verdict.standing import verdict
from multikv_contract import Level, MultikvError
from multikv_optimized.kernels.compile import H100, SHARED_LIMITS, Form, Forms, check

# The precision changes only calls on caches of 16 bits or fewer, and no miniature has one.
_LEVELS: dict[str, tuple[Level, ...]] = {
    "StandIn": ("allocate", "store", "forward"),
    "RoundingStandIn": ("store",),
}


def sample_of(forms: Iterable[Form]) -> list[Form]:
    """A few, among which each argument of each kernel takes every value that it takes in any."""
    new = [({(form.launch.kernel.name, *each) for each in form.traits}, form) for form in forms]
    chosen = []
    while new:
        traits, form = max(new, key=lambda pair: len(pair[0]))
        chosen.append(form)
        new = [(left, other) for own, other in new if (left := own - traits)]
    return chosen


def _run_suite(cases: tuple[str, ...], forms: Forms) -> bool:
    """Whether every check has passed. One that is skipped would leave its launches unseen."""
    from gpu.standin.backend import StandIn

    def name_the_newest(result: Result, done: int, total: int) -> None:
        for key in list(takewhile(lambda key: not forms[key].workload, reversed(forms))):
            forms[key] = forms[key]._replace(workload=f"{result.backend} · {result.case}")

    StandIn.listeners.append(partial(forms.note, ""))
    verdicts: list[str] = []
    for name, levels in _LEVELS.items():
        backend = "--backend", f"{StandIn.__module__}:{name}"
        # A level that is asked for must run, and the chosen cases may lack it.
        settings = Settings((backend,), () if cases else levels, cases=cases)
        run = run_suite(settings, workers=0, progress=name_the_newest)
        click.echo(suite_report(run) + "\n")
        verdicts.append(verdict(run))
    click.echo(f"the device held at most {StandIn.gpu.memory.peak / 2**30:.1f} GiB\n")
    return set(verdicts) == {"passed"}


@click.command()
@click.option("--sample", is_flag=True, help="Compile only enough for each value of each argument.")
@click.option("--case", "cases", multiple=True, metavar="GLOB", help="As in multikv check.")
@click.option(
    "--sm", multiple=True, type=click.Choice(list(SHARED_LIMITS)), default=[H100], show_default=True
)
def main(sample: bool, cases: tuple[str, ...], sm: tuple[int, ...]) -> None:
    """Run the suite on the path cuda, in both precisions, with a stand-in for the GPU.

    Then compile each distinct launch. Exits with 1 if a check does not pass, or if a kernel does
    not compile or needs too much shared memory.
    """
    os.environ.pop("TRITON_INTERPRET", None)
    # The compiler's workers are forked, which no pool of threads survives.
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
    forms = Forms()
    try:
        require_packages("triton", "numba")
        has_passed = _run_suite(cases, forms)
    except MultikvError as error:
        raise click.ClickException(str(error)) from None
    chosen = sample_of(forms.values()) if sample else list(forms.values())
    click.echo(f"compiling {len(chosen)} of the suite's {len(forms)} distinct launches")
    faults = check(chosen, sm, tuned=False)
    raise SystemExit(0 if has_passed and chosen and not faults else 1)


if __name__ == "__main__":
    main()
