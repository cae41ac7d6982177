"""Many small cases as one check."""

from collections import Counter
from collections.abc import Callable, Iterable

from multikv_conformance.verdict.finding import Inapplicable, Notes
from multikv_contract import Unsupported


def several(runs: Iterable[Callable[[Notes], object]]) -> Notes:
    """The notes count those that were judged as `cases`. If none was, the check is a skip."""
    notes, inapplicable = Notes(), Counter[str]()
    for run in runs:
        try:
            run(notes)
        except Unsupported as skip:
            (inapplicable if isinstance(skip, Inapplicable) else notes.skipped)[str(skip)] += 1
        else:
            notes.seen["cases"] += 1
    if not notes.seen["cases"]:
        [(reason, _)] = (notes.skipped or inapplicable).most_common(1)
        raise (Unsupported if notes.skipped else Inapplicable)(reason)
    return notes
