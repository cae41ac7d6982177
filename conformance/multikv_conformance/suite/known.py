"""A file of known failures: on each line a case or a glob, and after `#` the reason."""

from pathlib import Path

from multikv_contract import BadInput
from multikv_contract.json_text import read_text
from multikv_contract.limits import MAX_KNOWN_FAILURES


def read_known_failures(path: Path) -> dict[str, str]:
    """Each glob and its reason."""
    known = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        glob, _, reason = (part.strip() for part in line.partition("#"))
        if len(glob.split()) > 1:
            cause = (
                f"{glob[:60]!r} is not one case, such as glm-ring/store/*; put # before a reason"
            )
            raise BadInput(cause, file=f"{path}:{number}")
        if glob:
            known[glob] = reason or "listed without a reason"
        if len(known) > MAX_KNOWN_FAILURES:
            cause = f"lists more failures than the limit of {MAX_KNOWN_FAILURES:,}"
            raise BadInput(cause, file=str(path))
    return known
