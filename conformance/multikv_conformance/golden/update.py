"""`golden update`: new expected values, from the reference alone."""

import json
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from pathlib import Path

from multikv_conformance.files import case_text, write_atomically
from multikv_conformance.golden.check import golden_files, load_cases
from multikv_conformance.golden.record import SOURCE, recorded
from multikv_conformance.judges.changes import plan_changes
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import BadInput, Case, Unsupported
from multikv_contract.errors import MissingPackage
from multikv_contract.formats import to_json
from multikv_contract.json_text import count_values, read_text
from multikv_contract.limits import MAX_TEXT_BYTES


def update(paths: Iterable[Path], *, force: bool) -> Iterator[tuple[str, str, list[str]]]:
    """For each case: its place, what became of it, and the details.

    Every file is read before any is written, and one that does not change is not touched.
    """
    files = {path: load_cases(path) for path in golden_files(paths)}
    for path in filterfalse(Path.is_file, files):
        raise BadInput("is a pipe or a device, so it cannot be rewritten", file=str(path))
    for path, cases in files.items():
        changed, report = {}, []
        for place, case in cases.items():
            if not isinstance(case, Case):
                report.append((place, "kept", ["a life cycle of sequences has no expected values"]))
                continue
            if not force and (origin := _other_origin(case)):
                report.append((place, "kept", [f"{origin}; --force replaces it"]))
                continue
            try:
                new = recorded(case)
            except MissingPackage as error:
                raise error.in_file(place) from None
            except Unsupported as reason:
                report.append((place, "kept", [str(reason)]))
                continue
            except Mismatch as failure:
                raise BadInput(f"cannot be run by the reference: {failure}", file=place) from None
            except BadInput as error:
                raise error.in_file(place) from None
            if new != case:
                changed[place] = new
            report.append((place, "unchanged" if new == case else "updated", _changes(case, new)))
        if changed:
            text = _rewritten(path, changed)
            _require_readable(path, text, changed)
            write_atomically(path, text)
        yield from report


def _other_origin(case: Case) -> str | None:
    """Why the case's values are not the reference's to replace."""
    if case.source is None:
        return None if case.expect is None else "its expect has no source, so it is written by hand"
    return None if case.source == SOURCE else f"its source is {case.source}"


def _require_readable(path: Path, text: str, changed: dict[str, Case]) -> None:
    """Whole values can come to much more than a case's inputs."""
    try:
        if len(text.encode(errors="replace")) > MAX_TEXT_BYTES:
            raise BadInput(f"is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
        for each in [text] if str(path) in changed else text.split("\n"):
            count_values(each)
    except BadInput as error:
        raise BadInput(f"is left alone: with the new values it {error}", file=str(path)) from None


def _rewritten(path: Path, changed: dict[str, Case]) -> str:
    if str(path) in changed:
        return case_text(changed[str(path)])
    lines = read_text(path).removesuffix("\n").split("\n")
    for number in range(len(lines)):
        if case := changed.get(f"{path}:{number + 1}"):
            lines[number] = json.dumps(to_json(case), separators=(",", ":"))
    return "\n".join(lines) + "\n"


def _changes(old: Case, new: Case) -> list[str]:
    before, after = dict(old.expect or {}), dict(new.expect or {})
    changes = []
    for key in before | after:
        if key == "plan" and key in before and key in after:
            changes += plan_changes(to_json(before[key]), to_json(after[key]))
        elif before.get(key) != after.get(key):
            changes.append(f"expect.{key} {'changed' if key in before else 'added'}")
    return changes
