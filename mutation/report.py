"""What became of each target's mutants."""

import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mutation.mutants import ROOT, Mutant
from mutation.survivors import explanations

LEAST_KILLED = 0.95
_FATES = ("equivalent", "gap", "unexplained")
_HEAD = (
    *("Target", "Mutants", "Killed", "Share", "Equivalent", "Gaps", "Unexplained"),
    *("Share of small edits", "Not sampled", "Left out"),
)


@dataclass(frozen=True)
class Tally:
    name: str
    counts: Counter[str]
    unexplained: list[Mutant]

    @classmethod
    def of(
        cls, name: str, found: list[Mutant], picked: Container[str], killed: Container[str]
    ) -> "Tally":
        known, counts, unexplained = explanations(), Counter[str](), []
        for mutant in found:
            if mutant.id not in picked:
                counts["left out" if mutant.left_out else "not sampled"] += 1
                continue
            verdict = known[mutant.id].verdict if mutant.id in known else "unexplained"
            fate = "killed" if mutant.id in killed else verdict
            counts.update(("tried", fate))
            counts.update(() if mutant.removes_code else ("small tried", f"small {fate}"))
            unexplained += [mutant] if fate == "unexplained" else []
        return cls(name, counts, unexplained)


def unexplained(tallies: Sequence[Tally]) -> Iterator[str]:
    """Each as a line for survivors.toml."""
    for mutant in (mutant for tally in tallies for mutant in tally.unexplained):
        place = f"{Path(mutant.path).name}:{mutant.lines[0]} {mutant.function}"
        yield f"{mutant.id} {place}: {mutant.change}"


def table(tallies: Sequence[Tally]) -> str:
    rows = [_row(f"`{tally.name}`", tally.counts) for tally in tallies]
    rows += [_row("all", _total(tallies))] if len(tallies) > 1 else []
    return "\n".join(f"| {' | '.join(row)} |" for row in (_HEAD, ["---"] * len(_HEAD), *rows))


def write(tallies: Sequence[Tally]) -> None:
    page = ROOT / "docs" / "mutation.md"
    old = page.read_text(encoding="utf-8")
    new = re.sub(r"(?m)^\| Target \| Mutants .*\n(\|.*\n)*", f"{table(tallies)}\n", old)
    page.write_text(new, encoding="utf-8")


def passes(tallies: Sequence[Tally]) -> bool:
    total = _total(tallies)
    return not total["unexplained"] and total["killed"] >= LEAST_KILLED * total["tried"]


def _total(tallies: Sequence[Tally]) -> Counter[str]:
    return sum((tally.counts for tally in tallies), Counter[str]())


def _row(name: str, counts: Counter[str]) -> list[str]:
    def numbers(*keys: str) -> list[str]:
        return [f"{counts[key]:,}" for key in keys]

    def share(kind: str) -> str:
        tried = counts[f"{kind}tried"]
        return f"{counts[f'{kind}killed'] / tried:.1%}" if tried else "-"

    first, last = numbers("tried", "killed"), numbers("not sampled", "left out")
    return [name, *first, share(""), *numbers(*_FATES), share("small "), *last]
