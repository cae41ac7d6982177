"""`multikv plan`."""

from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import click

from multikv_cli.explain.advice import memory_advice, vllm_refusal
from multikv_cli.explain.figures import Explanation
from multikv_cli.explain.plan import Notes, plan_page, plan_text
from multikv_cli.inputs import FILE, MODEL, POLICY, plan_options, subject_of
from multikv_cli.launch.flags import Stated
from multikv_cli.launch.line import LaunchCommand
from multikv_cli.launch.sizing import Sizing
from multikv_cli.quantities import Amount
from multikv_cli.subject import Input
from multikv_conformance.answers import index_answer, plan_answer
from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.bounds import check_integers
from multikv_conformance.files import case_text, json_text, write_atomically
from multikv_conformance.reports.terminal import columns
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.words import printable
from multikv_contract import BadInput, Case, Index, OutOfMemory, PlanRefused
from multikv_contract.formats import to_json
from multikv_contract.quantities import NUMBER
from multikv_models.source import Source, read_source
from multikv_optimized import OptimizedBackend
from multikv_reference.ranks import each_stage


@click.command(cls=LaunchCommand)
@click.argument("file", type=MODEL)
@click.option(
    "--log", type=click.File("rb"), help="A start-up log of vLLM to explain, or - for stdin."
)
@click.option("--backend", default="optimized", show_default=True)
@click.option("--policy", type=POLICY, help="[default: published if there are groups, else vllm]")
@click.option(
    "--stage", type=Amount(NUMBER, 0), help="One pipeline stage.  [default: all as text, else 0]"
)
@click.option("--json", "as_json", is_flag=True, help="Print a golden case.")
@click.option("--html", type=FILE, help="Also write a page that draws the blocks to scale.")
@plan_options
def plan(
    file: str, log: BinaryIO | None, backend: str, as_json: bool, html: Path | None, **flags: Any
) -> None:
    """Pack a model's caches, and explain the plan.

    FILE is a topology, a config.json, a model's folder or a hub id. A launch line may follow it,
    or take its place: multikv plan vllm serve MODEL ... --memory 40GiB
    """
    source, stated = read_source(file), Stated.of(flags)
    if log:
        subject, agrees = _from_log(source, stated, log, as_json)
    else:
        subject, agrees = subject_of(source, stated), True
    case = Case(source=backend, topology=subject.case.topology, options=subject.case.options)
    notes = _notes(subject, backend, flags["ignored"])
    every = flags["stage"] is None and not as_json
    others = [each for each in each_stage(case.options) if every and each != case.options]
    with closing(load_candidate(("--backend", backend))) as candidate:
        trial = Trial(case, candidate)
        try:
            stages = [
                _explained(replace(case, options=o), candidate) for o in (case.options, *others)
            ]
        except PlanRefused as refusal:
            if as_json:
                click.echo(case_text(replace(case, expect=plan_answer(refusal))), nl=False)
            reason = _reason(refusal, trial, subject)
            raise type(refusal)(printable(f"{file}: {refusal.code}: {reason}")) from None
        explanation, index = stages[0]
        with trial.judging("index"):  # each of these asks the backend's index
            page = plan_page(explanation, index, notes) if html else ""
            text = "" if as_json else plan_text(stages, notes)
            indexed = {"index": index_answer(index)} if as_json else {}
    if html:
        write_atomically(html, page)
    if as_json:
        check_integers(explanation.plan, file)
        click.echo(json_text(to_json(case) | {"expect": plan_answer(explanation.plan) | indexed}))
        _warn(explanation, notes)
    else:
        click.echo(text)
    if not agrees:
        raise SystemExit(1)


def _warn(explanation: Explanation, notes: Notes) -> None:
    """What the text would say of the figures, beside JSON."""
    rows = notes.figures + notes.settings
    said = [f"{name}: {line}" for name, line in rows if name in ("not modelled", "ignored")]
    for warning in (*explanation.warnings(), *said):
        click.echo(printable(f"Warning: {warning}"), err=True)


def _from_log(source: Source, typed: Stated, file: BinaryIO, as_json: bool) -> tuple[Input, bool]:
    """Prints the comparison, and says whether the figures agree."""
    from multikv_cli.explain.startup import Comparison, startup_rows
    from multikv_cli.launch.log import read_log

    log = read_log(file, typed)
    subject = subject_of(source, log.stated) if source.is_config else None
    if subject is None or not _as_vllm(subject):
        raise BadInput("needs a config, with vLLM's own engine, policy and layouts", "--log")
    subject = replace(subject, unmodelled=subject.unmodelled + log.unmodelled)
    comparison = Comparison.of(log, subject)
    rows = startup_rows(source, comparison)
    if not comparison.agrees():
        rows += [["not modelled", line] for line in subject.unmodelled]
    click.echo(f"{columns(rows)}\n", err=as_json)
    return subject, comparison.agrees()


def _as_vllm(subject: Input) -> Sizing | None:
    """vLLM's own sums, if the case is one that it could serve."""
    options = subject.case.options
    if subject.release and options.policy == "vllm" and options.layout != "pools":
        return Sizing.of(OptimizedBackend(), subject.case, subject.release)
    return None


def _notes(subject: Input, backend: str, ignored: tuple[str, ...] | None) -> Notes:
    settings = [("backend", backend), *(("assumed", line) for line in subject.assumptions)]
    settings += [("ignored", " ".join(ignored))] if ignored else []
    figures = []
    with suppress(PlanRefused):  # the plan itself will say why
        if sizing := _as_vllm(subject):
            figures.append((f"vLLM {sizing.release.name}", str(sizing.outcome())))
    return Notes(settings, [*figures, *(("not modelled", line) for line in subject.unmodelled)])


def _explained(case: Case, candidate: Candidate) -> tuple[Explanation, Index]:
    trial = Trial(case, candidate)
    answer = trial.usable_answer()
    if isinstance(answer, PlanRefused):
        raise answer
    with trial.judging("index"):
        return Explanation(case, answer), candidate.backend.index(case.topology, answer)


def _reason(refusal: PlanRefused, trial: Trial, subject: Input) -> str:
    if not isinstance(refusal, OutOfMemory):
        return str(refusal)
    with trial.judging("plan"):
        advice = memory_advice(trial.candidate.backend, trial.case)
    sizing = _as_vllm(subject)
    caveats = (f"Not modelled: {line}." for line in subject.unmodelled)
    return " ".join([advice, *([vllm_refusal(sizing)] if sizing else []), *caveats])
