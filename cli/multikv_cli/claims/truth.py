"""The value that a backend gives for a claim."""

from dataclasses import replace
from functools import lru_cache
from os.path import exists
from pathlib import Path
from typing import Any

import click

from multikv_cli.claims.syntax import Claim
from multikv_cli.inputs import POLICY, plan_options, subject_of
from multikv_cli.launch.flags import Stated
from multikv_cli.quantities import Amount
from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.declared import within
from multikv_conformance.runner.planned import Planned
from multikv_contract import BadInput, Case, Index, PlanRefused, Unsupported
from multikv_contract.errors import suggestion
from multikv_contract.formats import to_json
from multikv_contract.quantities import NUMBER
from multikv_models.miniatures import MINIATURES
from multikv_models.source import Source, read_source


@click.command(add_help_option=False)
@click.option("--policy", type=POLICY)
@click.option("--stage", type=Amount(NUMBER, 0))
@plan_options
def _flags(**flags: Any) -> None:
    """Only its parser is used."""


class Truth:
    """An engine keeps one index, so only the last subject's is remembered."""

    def __init__(self, candidate: Candidate) -> None:
        if not {"plan", "index"} & {*candidate.levels}:
            cause = f"{candidate.name} has neither the plan nor the index level"
            raise BadInput(cause, candidate.arguments[0])
        self._candidate = candidate
        self._indexed = lru_cache(maxsize=1)(self._index)

    def of(self, claim: Claim, folder: Path) -> int:
        """A subject that is a file is looked for in `folder`."""
        if f"no_{claim.what}" in self._candidate.limits:
            raise BadInput(f"{self._candidate.name} declares that it has no {claim.what}")
        try:
            planned, index, names = self._indexed(claim.subject, claim.flags, folder)
            if claim.cache is not None and claim.cache not in names:
                hint = suggestion(claim.cache, names)
                raise BadInput(f"{claim.cache!r:.200} is no cache in the plan{hint}")
            with planned.judging("index"):
                return _value(index, claim.what, claim.cache or "")
        except Unsupported as refusal:
            raise BadInput(f"{self._candidate.name} cannot answer: {refusal}") from None

    def _index(
        self, subject: str, flags: tuple[str, ...], folder: Path
    ) -> tuple[Planned, Index, list[str]]:
        case = self._case(_source(subject, folder), _stated(flags))
        planned = Planned(case, self._candidate)
        plan = planned.usable_answer()
        if isinstance(plan, PlanRefused):
            raise BadInput(f"{subject} has no plan: {plan.code}: {plan}")
        borrowers = [name for name, owner in case.topology.borrows.items() if owner in plan.pages]
        with planned.judging("index"):
            index = self._candidate.backend.index(case.topology, plan)
        return planned, index, [*plan.pages, *borrowers]

    def _case(self, source: Source, stated: Stated) -> Case:
        """A default that the backend lacks gives way to the first that it declares."""
        candidate, case = self._candidate, subject_of(source, stated).case
        for key, declared in (("policy", candidate.policies), ("layout", candidate.layouts)):
            if declared and getattr(case.options, key) not in declared:
                stated = Stated.of({key: declared[0]}) | stated
                case = subject_of(source, stated).case
        inside = within(case.topology, candidate.limits)
        if len(inside.caches) < len(case.topology.caches):
            raise Unsupported("it lacks a kind of cache that the subject has")
        return replace(case, topology=inside)


def _stated(flags: tuple[str, ...]) -> Stated:
    try:
        return Stated.of(_flags.make_context("claim", list(flags)).params)
    except click.UsageError as error:
        raise BadInput(error.format_message()) from None


def _source(subject: str, folder: Path) -> Source:
    """Never a hub id, so that a check needs no network."""
    if subject in MINIATURES:
        return Source(subject, subject, to_json(MINIATURES[subject].topology))
    if not exists(folder / subject):
        hint = suggestion(subject, MINIATURES)
        raise BadInput(f"{subject!r:.200} is no miniature, and no file in {folder}/{hint}")
    return read_source(folder / subject)


def _value(index: Index, what: str, cache: str) -> int:
    if what == "flat":
        return index.find(cache).value
    if what == "slot":
        return index.resolve(cache).slot.value
    if what == "group":
        return index.entries[index.find(cache).value].group.value
    return int(getattr(index, what))
