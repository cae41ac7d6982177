"""A backend's own choices, measured against the reference's."""

from collections.abc import Iterator

from multikv_conformance.verdict.finding import Notes
from multikv_conformance.verdict.words import listed

LEAST = 0.8  # a ratio below this is a warning
_MOST_WARNINGS = 3
_LOSSES = {
    "capacity": "lost memory: its capacity is {} of the reference's",
    "reuse": "lost reuse: its prefix hits cover {} of the reference's",
    "density": "lost memory: the reference needs {} of the blocks that it holds",
}


def ratios(notes: Notes) -> dict[str, list[tuple[float, str]]]:
    """For each measure, the ratio of each subject, the worst first."""
    found: dict[str, list[tuple[float, str]]] = {}
    for key, due in notes.due.items():
        measure, _, subject = key.partition(": ")
        if due:
            found.setdefault(measure, []).append((notes.got[key] / due, subject))
    return {
        measure: sorted(found[measure], key=lambda each: (each[0], len(each[1])))
        for measure in _LOSSES
        if measure in found
    }


def losses(notes: Notes) -> Iterator[str]:
    """
    >>> notes = Notes()
    >>> notes.measure("reuse", "with states", 8, 32)
    >>> list(losses(notes))
    ["lost reuse: its prefix hits cover 25% of the reference's with states"]
    """
    for measure, subjects in ratios(notes).items():
        if low := [(ratio, subject) for ratio, subject in subjects if ratio < LEAST]:
            (ratio, subject), *others = low
            more = listed([f"{percent(ratio)} {subject}" for ratio, subject in others], 2)
            yield "; ".join([f"{_LOSSES[measure].format(percent(ratio))} {subject}", *more])


def percent(ratio: float) -> str:
    return "under 1%" if 0 < ratio < 0.01 else f"{int(100 * ratio)}%"


def warnings_of(notes: Notes) -> list[str]:
    return [*losses(notes), *listed(list(dict.fromkeys(notes.warnings)), _MOST_WARNINGS)]
