"""The golden files of the miniatures, which every run of the suite checks."""

from functools import cache
from pathlib import Path

from multikv_conformance.golden.check import golden_files
from multikv_contract import Case
from multikv_contract.formats import read_cases

FOLDER = Path(__file__).parent / "cases"


@cache
def shipped_cases() -> dict[str, Case]:
    """Each file holds one case, which takes the file's name."""
    return {
        path.stem: case for path in golden_files([FOLDER]) for case in read_cases(path).values()
    }
