"""The list of bugs, and a copy of vLLM that has one of them."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from multikv_contract import BadInput
from multikv_contract.formats import from_json

LIST = Path(__file__).with_name("bugs.jsonl")


@dataclass(frozen=True)
class Bug:
    """Each edit is a start, an end and their new text, in the `file` whose hash begins `sha256`.

    `first_try` says whether the suite caught it before anyone had looked at it, if that was tried.
    """

    number: int
    url: str
    area: str
    symptom: str
    trigger: str
    change: str
    file: str
    sha256: str
    edits: tuple[tuple[int, int, str], ...]
    first_try: bool | None = None
    excuse: str | None = None


def read_bugs() -> dict[int, Bug]:
    bugs = (from_json(Bug, json.loads(line)) for line in LIST.read_text("utf-8").splitlines())
    return {bug.number: bug for bug in bugs}


def link_copy(release: Path, folder: Path) -> None:
    """`folder` becomes links to the files of `release`."""
    shutil.copytree(
        release,
        folder,
        copy_function=lambda source, target: Path(target).symlink_to(source),
        ignore=shutil.ignore_patterns("__pycache__"),
    )


@contextmanager
def put_back(bug: Bug, folder: Path) -> Iterator[None]:
    """An edited file stands in the place of its link."""
    path = folder / bug.file
    source, text = path.readlink(), path.read_text("utf-8")
    if not hashlib.sha256(text.encode()).hexdigest().startswith(bug.sha256):
        raise BadInput(f"is not the file that the edits of {bug.number} fit", file=str(source))
    for start, end, new in sorted(bug.edits, reverse=True):
        text = text[:start] + new + text[end:]
    path.unlink()
    path.write_text(text, "utf-8")
    try:
        yield
    finally:
        path.unlink()
        path.symlink_to(source)
