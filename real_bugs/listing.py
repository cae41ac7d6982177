"""The lists of bugs, one for each engine."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from multikv_contract import BadInput
from multikv_contract.formats import from_json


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

    def edited(self, release: Path) -> str:
        """The text of its file, with the bug in it."""
        source = release / self.file
        text = source.read_text("utf-8") if source.is_file() else ""
        if not hashlib.sha256(text.encode()).hexdigest().startswith(self.sha256):
            raise BadInput(f"is not the file that the edits of {self.number} fit", file=str(source))
        for start, end, new in sorted(self.edits, reverse=True):
            text = text[:start] + new + text[end:]
        return text


def read_bugs(engine: str) -> dict[int, Bug]:
    lines = Path(__file__).with_name(f"{engine}.jsonl").read_text("utf-8").splitlines()
    return {bug.number: bug for bug in (from_json(Bug, json.loads(line)) for line in lines)}
