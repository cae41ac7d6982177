"""`multikv diff`."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from multikv_cli.explain.comparison import Side, both_refused, comparison_table, side_changes
from multikv_cli.inputs import FILE, POLICY, plan_options, read_input
from multikv_cli.launch.line import LaunchCommand
from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.runner.trial import Trial
from multikv_conformance.verdict.words import printable
from multikv_contract import BadInput, Plan, PlanRefused, Unsupported
from multikv_contract.formats import from_json


@click.command(cls=LaunchCommand)
@click.argument("paths", nargs=-1, required=True, type=FILE)
@click.option("--backend", "backends", multiple=True, help="Once, or once for each side.")
@click.option(
    "--policy", "policies", multiple=True, type=POLICY, help="Once, or once for each side."
)
@plan_options
def diff(
    paths: tuple[Path, ...], backends: tuple[str, ...], policies: tuple[str, ...], **flags: Any
) -> None:
    """Compare two plans, by meaning. The exit status is 1 if they differ, or there are none.

    \b
    multikv diff before.json after.json                       two outputs of plan --json
    multikv diff MODEL --policy vllm --policy optimal         two policies
    multikv diff FOLDER --backend reference --backend my:Own  every model in a folder
    """
    if max(len(paths), len(backends), len(policies)) != 2:
        raise click.UsageError("Give two files, two policies or two backends, and no more.")
    if flags["ignored"]:
        click.echo(f"ignored: {' '.join(flags['ignored'])}", err=True)
    with ExitStack() as stack:
        candidates = [
            stack.enter_context(closing(load_candidate(("--backend", name))))
            for name in backends or ("optimized",)
        ]

        def pair(first: Path, second: Path) -> tuple[Side, Side]:
            """Two plans of one file serve one length, whatever each engine would take."""
            recorded = not backends and not policies
            one, other = (policies[0], policies[-1]) if policies else (None, None)
            before = _side(first, candidates[0], flags | {"policy": one}, recorded)
            alike = first == second and flags["max_model_len"] is None
            length = {"max_len": before.case.options.max_len} if alike else {}
            return before, _side(
                second, candidates[-1], flags | length | {"policy": other}, recorded
            )

        if len(paths) == 1 and paths[0].is_dir() and not (paths[0] / "config.json").exists():
            sides = {}
            for model in _models(paths[0]):
                try:
                    sides[model.name] = pair(model, model)
                except (BadInput, Unsupported) as error:
                    click.echo(printable(f"skipped {model.name}: {error}"), err=True)
            if not sides:
                raise BadInput("holds no model that can be compared", file=str(paths[0]))
            same = _report_folder(sides)
        else:
            same = _report_pair(*pair(paths[0], paths[-1]))
    raise SystemExit(int(not same))


def _report_pair(before: Side, after: Side) -> bool:
    lines = side_changes(before, after)
    if refusals := both_refused(before, after):
        lines = ["Both plans were refused, so nothing was compared.", *refusals]
    click.echo("\n".join(map(printable, lines)) or "The plans are the same.")
    return not lines


def _report_folder(sides: dict[str, tuple[Side, Side]]) -> bool:
    click.echo(comparison_table(sides))
    refused = {name: lines for name, pair in sides.items() if (lines := both_refused(*pair))}
    for name, refusals in refused.items():
        click.echo("\n".join(map(printable, [f"{name}: both plans were refused.", *refusals])))
    if len(refused) == len(sides):
        click.echo("Every plan was refused, so nothing was compared.")
        return False
    return not any(side_changes(*pair) for pair in sides.values())


def _models(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() == ".json" or (path / "config.json").is_file()
    )


def _side(path: Path, candidate: Candidate, flags: dict[str, Any], recorded: bool) -> Side:
    """With `recorded`, a case that holds its answer is taken at its word."""
    case = read_input(path, flags).case
    expect = case.expect if recorded and case.expect else {}
    if "error" in expect:
        return Side(case, expect["error"])
    if "plan" in expect:
        try:
            return Side(case, from_json(Plan, expect["plan"]))
        except BadInput as error:
            raise error.inside("expect.plan").in_file(str(path)) from None
    answer = Trial(case, candidate).usable_answer()
    if isinstance(answer, PlanRefused):
        return Side(case, answer.code, str(answer) or "no reason given")
    return Side(case, answer)
