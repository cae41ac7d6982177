"""Which of a checkout's differences change the engine, and which lines must run to reach them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tokenize import TokenError

from multikv_conformance.checkout.git import Checkout, Difference
from multikv_conformance.checkout.statements import Statement, statements

_CODE = {".py", ".pyx", ".rs", ".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inc", ".inl"}
_CODE |= {".cu", ".cuh", ".hip", ".cl", ".metal", ".mm", ".ptx", ".s", ".S"}
_PROSE = {".md", ".rst", ".txt", ".png", ".jpg", ".svg", ".pyi", ".pyc", ".typed", ".orig", ""}
_NO_ENGINE = {"test", "tests", "doc", "docs", "example", "examples", "benchmark", "benchmarks"}
_NO_ENGINE_OUTSIDE = {*_NO_ENGINE, "tools", "scripts", "build", "site-packages"}
_UNREADABLE = (OSError, SyntaxError, ValueError, TokenError)


@dataclass(frozen=True)
class Change:
    """One file. `witnesses` are those of each changed line, and `code` is all its lines of code.

    `obstacle` says why none of it can be seen to run.
    """

    name: str
    path: str = ""
    witnesses: dict[int, frozenset[int]] = field(default_factory=dict)
    code: tuple[int, ...] = ()
    obstacle: str = ""

    def missed(self, seen: set[int]) -> list[int]:
        return [line for line, each in sorted(self.witnesses.items()) if each.isdisjoint(seen)]


def changes(checkout: Checkout, source: Path) -> Iterator[Change]:
    """`source` is the folder of the engine's package."""
    root = checkout.root
    for difference in checkout.differences():
        path = root / difference.name
        if is_engine(path, source, root) and path.exists():
            yield _change(checkout, difference)
        elif is_engine(root / difference.old_name, source, root):
            yield Change(difference.old_name, obstacle="was deleted, and no run shows who needs it")


def is_engine(path: Path, source: Path, root: Path) -> bool:
    """Code anywhere and data in the package, but no docs, tests, examples and the like.

    >>> root = Path("/e")
    >>> names = "e/a.py e/a.json csrc/a.cu e/a.md e/tests/a.py tools/a.py .ci/a.py report.json"
    >>> [name for name in names.split() if is_engine(root / name, root / "e", root)]
    ['e/a.py', 'e/a.json', 'csrc/a.cu']
    """
    is_inside = source != root and path.is_relative_to(source)
    parts = path.relative_to(source if is_inside else root).parts
    if not (_NO_ENGINE if is_inside else _NO_ENGINE_OUTSIDE).isdisjoint(parts[:-1]):
        return False
    if any(part.startswith(".") for part in parts):
        return False
    if is_inside:
        return path.suffix not in _PROSE or path.is_dir()  # a submodule
    return path.suffix in _CODE and not path.name.startswith(("test_", "conftest."))


def _change(checkout: Checkout, difference: Difference) -> Change:
    name, blob, path = difference.name, difference.blob, checkout.root / difference.name
    if path.suffix != ".py":
        return Change(name, obstacle="never ran, as far as is known: it is not Python")
    try:
        new = statements(path.read_bytes())
    except _UNREADABLE as error:
        return Change(name, obstacle=f"never ran: {type(error).__name__}: {error}")
    lines = list(new) if blob is None else list(_changed_lines(checkout, blob, name, new))
    if 0 in lines:
        return Change(name, obstacle="has no code left, and no run shows who needs it")
    witnesses = {line: new[line].witnesses for line in lines}
    if new and not lines and difference.old_name != name:
        witnesses = {min(new): frozenset(new)}
    return Change(name, str(path.resolve()), witnesses, tuple(new))


def _changed_lines(
    checkout: Checkout, blob: str, name: str, new: dict[int, Statement]
) -> Iterator[int]:
    @cache
    def old() -> dict[int, Statement] | None:
        try:
            return statements(checkout.text(blob))
        except _UNREADABLE:
            return None

    for removed, added in checkout.hunks(blob, name):
        if lines := [line for line in added if line in new]:
            yield from lines
        elif removed and (before := old()) is None:
            yield _neighbour(new, added.start, 0)
        elif removed and before and (gone := [line for line in removed if line in before]):
            first, last = before[gone[0]], before[gone[-1]]
            if first.lines[0] < gone[0]:  # a part of a statement
                yield max((line for line in new if line < added.start), default=0)
            else:
                is_part = last.lines[-1] > gone[-1]
                yield _neighbour(new, added.start, (last if is_part else first).indent)


def _neighbour(new: dict[int, Statement], place: int, indent: int) -> int:
    """The line by which deleted ones count: the next in their block, or else the one before."""
    after = next((line for line in new if line >= place), 0)
    if after and new[after].indent >= indent:
        return after
    before = (line for line in new if line < place and new[line].indent <= indent)
    return max((new[line].lines[0] for line in before), default=after)
