"""`multikv plan`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from multikv_cli.explain.advice import memory_advice
from multikv_cli.explain.figures import Explanation
from multikv_cli.explain.plan import plan_page, plan_text
from multikv_cli.inputs import FILE, POLICY, plan_options, read_input
from multikv_conformance.answers import index_answer, plan_answer
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.bounds import check_integers
from multikv_conformance.files import case_text, json_text, write_atomically
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.words import printable
from multikv_contract import Case, OutOfMemory, PlanRefused
from multikv_contract.formats import to_json


@click.command()
@click.argument("file", type=FILE)
@click.option("--backend", default="optimized", show_default=True)
@click.option("--policy", type=POLICY, help="[default: published if there are groups, else vllm]")
@plan_options
@click.option("--json", "as_json", is_flag=True, help="Print a golden case.")
@click.option("--html", type=FILE, help="Also write a page that draws the blocks to scale.")
def plan(file: Path, backend: str, as_json: bool, html: Path | None, **flags: Any) -> None:
    """Pack a model's caches, and explain the plan.

    FILE is a topology, a config.json or a model's folder.
    """
    source = read_input(file, flags)
    case = Case(source=backend, topology=source.case.topology, options=source.case.options)
    with closing(load_candidate(("--backend", backend))) as candidate:
        trial = Trial(case, candidate)
        answer = trial.usable_answer()
        if isinstance(answer, PlanRefused):
            if as_json:
                click.echo(case_text(replace(case, expect=plan_answer(answer))), nl=False)
            with trial.judging("plan"):
                short = isinstance(answer, OutOfMemory)
                reason = memory_advice(candidate.backend, case) if short else answer
            raise type(answer)(printable(f"{file}: {answer.code}: {reason}"))
        explanation = Explanation(case, answer)
        settings = [("backend", backend), *(("assumed", line) for line in source.assumptions)]
        with trial.judging("index"):  # each of these asks the backend's index
            index = candidate.backend.index(case.topology, answer)
            page = plan_page(explanation, index, settings) if html else ""
            text = "" if as_json else plan_text(explanation, index, settings)
            expect = plan_answer(answer) | {"index": index_answer(index)} if as_json else None
        if html:
            write_atomically(html, page)
        if not as_json:
            click.echo(text)
            return
        check_integers(answer, str(file))
        click.echo(json_text(to_json(case) | {"expect": expect}))
        for warning in explanation.warnings():
            click.echo(printable(f"Warning: {warning}"), err=True)
