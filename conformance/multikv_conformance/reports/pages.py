"""Self-contained HTML pages. Every value is escaped, and a page may load and run nothing."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from multikv_conformance.reports import text
from multikv_conformance.verdict.results import Run
from multikv_conformance.verdict.standing import exit_status, standings
from multikv_conformance.verdict.words import printable
from multikv_contract import LEVELS


def render(template: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader("multikv_conformance.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": printable, "cell": text.cell}
    return environment.get_template(template).render(values)


def suite_page(run: Run) -> str:
    return render(
        "suite.html",
        title="multikv conformance",
        run=run,
        levels=LEVELS,
        summary=text.summary(run),
        holds=not exit_status(run),
        failures=[text.failure(result) for result in run.findings],
        backends=[(each, text.heading(each), text.remarks(run, each)) for each in standings(run)],
    )
