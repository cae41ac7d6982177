"""Finding golden files, and loading their cases as trials."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.measures import check_page_sizes
from multikv_conformance.runner.trial import Trial, levels_of
from multikv_conformance.verdict.finding import AnyCase, differences, field_name
from multikv_contract import BadInput, Cache, Case, StateCache
from multikv_contract.case import event_tokens
from multikv_contract.errors import suggestion
from multikv_contract.formats import read_any_cases, to_json
from multikv_contract.sequences import SequenceCase
from multikv_models.checkpoints import CHECKPOINTS
from multikv_models.miniatures import MINIATURES, VOCABULARY

_SUFFIXES = (".json", ".jsonl")
_PACKING = ("layer", "draft", "block_tokens", "page_bytes", "page_align", "stride_align")


def golden_files(paths: Iterable[Path]) -> Iterator[Path]:
    """The files themselves, and the golden files anywhere under a folder."""
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        found = sorted(p for p in path.rglob("*") if p.suffix.lower() in _SUFFIXES and p.is_file())
        if not found:
            raise BadInput("holds no .json or .jsonl file", file=str(path))
        yield from found


def load_cases(path: Path) -> dict[str, AnyCase]:
    """The cases of one file, each under its place."""
    cases = read_any_cases(path)
    for place, case in cases.items():
        try:
            if isinstance(case, Case):
                _check_pages(case)
                _check_miniature(case)
            else:
                _check_checkpoint(case)
        except BadInput as error:
            raise error.in_file(place) from None
    return cases


def _check_pages(case: Case) -> None:
    try:
        check_page_sizes(case.topology)
    except BadInput as error:
        raise error.inside("topology") from None


def _check_checkpoint(case: SequenceCase) -> None:
    if (name := case.checkpoint) not in CHECKPOINTS:
        raise BadInput(
            f"{name!r:.60} is no checkpoint{suggestion(name, CHECKPOINTS)}", "checkpoint"
        )
    _check_tokens(case)


def _check_miniature(case: Case) -> None:
    if case.miniature is None:
        return
    if case.miniature not in MINIATURES:
        cause = f"{case.miniature!r} is no miniature{suggestion(case.miniature, MINIATURES)}"
        raise BadInput(cause, "miniature")
    if "forward" not in levels_of(case):
        return
    given = {cache.name: _as_modelled(cache) for cache in case.topology.caches}
    for cache in MINIATURES[case.miniature].topology.caches:
        if cache.name not in given:
            raise BadInput(f"lacks {cache.name!r}, which the miniature needs", "topology.caches")
        for path, needed, got in differences(_as_modelled(cache), given[cache.name]):
            if path == ("block_tokens",) and isinstance(got, int) and got > cache.block_tokens:
                continue
            cause = (
                f"{field_name(path)} of {cache.name!r} is {got}, and the miniature's is {needed}"
            )
            raise BadInput(cause, "topology.caches")
    for name, owner in MINIATURES[case.miniature].topology.borrows.items():
        if case.topology.borrows.get(name) != owner:
            raise BadInput(
                f"must lead {name!r} to {owner!r}, as in the miniature", "topology.borrows"
            )
    _check_tokens(case)


def _check_tokens(case: AnyCase) -> None:
    highest = max(chain(*event_tokens(case.events)), default=0)
    if highest >= VOCABULARY:
        cause = f"hold the token {highest}, and a miniature's are below {VOCABULARY}"
        raise BadInput(cause, "events")


def _as_modelled(cache: Cache) -> dict[str, object]:
    """The fields that a model depends on. A ring's block is what it remembers, so it may grow."""
    is_ring = not isinstance(cache, StateCache) and cache.keep == "ring"
    return {
        field: value
        for field, value in to_json(cache, defaults=True).items()
        if field not in _PACKING or (is_ring and field == "block_tokens")
    }


def golden_trial(case: Case, candidate: Candidate) -> Trial:
    """A case with no `expect` is judged by the invariants."""
    return Trial(case, candidate, "invariants" if case.expect is None else "exact")
