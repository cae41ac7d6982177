"""Checking a backend against golden files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.judges.measures import check_page_sizes
from multikv_conformance.judges.trial import Trial
from multikv_contract import BadInput, Case
from multikv_contract.errors import suggestion
from multikv_contract.formats import read_cases
from multikv_models.miniatures import MINIATURES

_SUFFIXES = (".json", ".jsonl")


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


def load_cases(path: Path) -> dict[str, Case]:
    """The cases of one file, each under its place."""
    cases = read_cases(path)
    for place, case in cases.items():
        try:
            check_page_sizes(case.topology)
        except BadInput as error:
            raise error.inside("topology").in_file(place) from None
        if case.miniature is not None and case.miniature not in MINIATURES:
            cause = f"{case.miniature!r} is no miniature{suggestion(case.miniature, MINIATURES)}"
            raise BadInput(cause, "miniature", place)
    return cases


def golden_trial(case: Case, candidate: Candidate) -> Trial:
    """A case with no `expect` is judged by the invariants."""
    return Trial(case, candidate, "invariants" if case.expect is None else "exact")
