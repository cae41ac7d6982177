"""The mutants of a source file: mutmut's operators, applied one at a time."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import libcst as cst
from libcst import matchers as m
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import code_removing_operators, mutation_operators

ROOT = Path(__file__).parent.parent
_OPERATORS = [
    each for each in mutation_operators if each[1] not in ("string.lower", "string.upper")
]
_NO_CODE = (
    m.Annotation()
    | m.Decorator()
    | m.Import()
    | m.ImportFrom()
    | m.If(test=m.Name("TYPE_CHECKING"))
    | m.AnnAssign(annotation=m.Annotation(m.Name("TypeAlias")))
    | m.Assign(value=m.Call(m.Name("TypeVar")) | m.Subscript(m.Name("Literal")))
    | m.Assign(targets=[m.AssignTarget(m.Name("__all__") | m.Name("__slots__"))])
)
_WORDS = m.Name(m.MatchRegex("cause|subject|reason|hint"))
_BAD_INPUT = m.SimpleStatementLine([m.Raise(m.Call(m.Name("BadInput")))])
# What the contract leaves open, so that no conformance suite may judge it.
_LEFT_OUT = {
    "wording": m.Assign(targets=[m.AssignTarget(_WORDS)]) | m.FunctionDef(m.Name("__str__")),
    "guards": m.If(body=m.IndentedBlock([m.ZeroOrMore(), _BAD_INPUT])) | m.Assert(),
}


@dataclass(frozen=True)
class Mutant:
    """`id` outlasts edits elsewhere in the file. `source[start:end]` becomes `new`."""

    id: str
    path: str
    function: str
    lines: range
    start: int
    end: int
    new: str
    change: str
    removes_code: bool
    left_out: str

    def applied(self, source: str) -> str:
        return source[: self.start] + self.new + source[self.end :]


def mutants_of(path: str) -> list[Mutant]:
    """`path` is from the project's root."""
    source = (ROOT / path).read_text(encoding="utf-8")
    finder = _Finder(path, source)
    MetadataWrapper(finder.module, unsafe_skip_copy=True).visit(finder)
    return finder.found


class _Finder(cst.CSTVisitor):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, path: str, source: str) -> None:
        self.module, self._path, self._source = cst.parse_module(source), path, source
        self.found: list[Mutant] = []
        self._line_starts = [0, 0, *(match.end() for match in re.finditer("\n", source))]
        self._stack: list[tuple[cst.CSTNode, str]] = []
        self._seen: Counter[str] = Counter()

    def on_visit(self, node: cst.CSTNode) -> bool:
        left_out = self._stack[-1][1] if self._stack else ""
        is_statement = isinstance(node, (cst.BaseStatement, cst.BaseSmallStatement))
        if is_statement and not left_out:
            left_out = next((why for why, kind in _LEFT_OUT.items() if m.matches(node, kind)), "")
        if isinstance(node, cst.Raise):
            left_out = left_out or "wording"
        self._stack.append((node, left_out))
        if m.matches(node, _NO_CODE):
            return False
        self.found += self._mutants(node, left_out)
        return True

    def on_leave(self, original_node: cst.CSTNode) -> None:
        self._stack.pop()

    def _mutants(self, node: cst.CSTNode, left_out: str) -> Iterator[Mutant]:
        for kind, _, operator in _OPERATORS:
            for mutated in operator(node) if isinstance(node, kind) else ():
                yield self._mutant(node, mutated, operator in code_removing_operators, left_out)

    def _mutant(self, node: cst.CSTNode, mutated: cst.CSTNode, removes: bool, why: str) -> Mutant:
        start, end = self._offsets(node)
        new = self.module.code_for_node(mutated)
        if isinstance(node, cst.Match):  # its text lacks the indentation around it
            new = new.rstrip().replace("\n", "\n" + " " * self._place(node).start.column)
        parents = [parent for parent, _ in self._stack]
        named = (cst.ClassDef, cst.FunctionDef)
        function = ".".join(parent.name.value for parent in parents if isinstance(parent, named))
        # A tracer reports the lines of a statement in no dependable way, so any of them will do.
        statement = next(p for p in reversed(parents) if isinstance(p, cst.BaseStatement))
        last = self._place(statement if m.matches(statement, m.SimpleStatementLine()) else node)
        lines = range(self._place(statement).start.line, last.end.line + 1)
        first, past = self._source.rfind("\n", 0, start) + 1, self._source.find("\n", end)
        before = self._source[first:past]
        after = self._source[first:start] + new + self._source[end:past]
        if re.sub(r"\W|strict=\w+", "", before) == re.sub(r"\W|strict=\w+", "", after) and (
            re.findall(r"strict=\w+", before) != re.findall(r"strict=\w+", after)
        ):
            why = why or "guards"
        change = f"{' '.join(before.split())}  →  {' '.join(after.split())}"
        key = f"{self._path} {function} {change}"
        self._seen[key] += 1
        name = hashlib.sha256(f"{key} {self._seen[key]}".encode()).hexdigest()[:7]
        return Mutant(name, self._path, function, lines, start, end, new, change, removes, why)

    def _place(self, node: cst.CSTNode) -> CodeRange:
        place: CodeRange = self.get_metadata(PositionProvider, node)
        return place

    def _offsets(self, node: cst.CSTNode) -> tuple[int, int]:
        place, starts = self._place(node), self._line_starts
        return starts[place.start.line] + place.start.column, starts[
            place.end.line
        ] + place.end.column
