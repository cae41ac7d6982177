"""The list of bugs, and a copy of vLLM that has one of them."""

import hashlib
import json
import shutil
import tempfile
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

    @property
    def nearest_checks(self) -> str:
        """A glob. They run first, to save time."""
        by_area = {"kernel": "*/store", "worker": "*/allocate/worker-*"}
        return "*/plan" if "planning" in self.file else by_area.get(self.area, "*/allocate")


def read_bugs() -> dict[int, Bug]:
    bugs = (from_json(Bug, json.loads(line)) for line in LIST.read_text("utf-8").splitlines())
    return {bug.number: bug for bug in bugs}


@contextmanager
def copy_with(release: Path, bug: Bug | None) -> Iterator[Path]:
    """A folder of links to the files of `release`, and the edited file in the place of its own."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(
            release,
            folder,
            copy_function=lambda source, target: Path(target).symlink_to(source),
            ignore=shutil.ignore_patterns("__pycache__"),
            dirs_exist_ok=True,
        )
        if bug is not None:
            Path(folder, bug.file).unlink()
            Path(folder, bug.file).write_text(_edited(release / bug.file, bug), "utf-8")
        yield Path(folder)


def _edited(source: Path, bug: Bug) -> str:
    text = source.read_text("utf-8")
    if not hashlib.sha256(text.encode()).hexdigest().startswith(bug.sha256):
        raise BadInput(f"is not the file that the edits of {bug.number} fit", file=str(source))
    for start, end, new in sorted(bug.edits, reverse=True):
        text = text[:start] + new + text[end:]
    return text
