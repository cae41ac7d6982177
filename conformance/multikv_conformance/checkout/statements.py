"""The executable lines of a Python file, and what shows that each of them ran."""

import ast
import io
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

_NO_CODE = (tokenize.ENCODING, tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT)
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Statement:
    """A simple statement, or the heading of a block.

    It ran if any of its `witnesses` did. Those are lines; -n is a call of the function at line n.
    """

    lines: tuple[int, ...]
    indent: int
    witnesses: frozenset[int]


def statements(source: bytes) -> dict[int, Statement]:
    """The statement of each line that has code, in order. Raises `SyntaxError`.

    >>> found = statements(b'''def f(a,
    ...       b=1):
    ...     "A docstring."
    ...     return (a +
    ...             # A comment.
    ...             b)
    ... ''')
    >>> {line: sorted(each.witnesses) for line, each in found.items()}
    {1: [4, 6], 2: [4, 6], 4: [4, 6], 6: [4, 6]}
    """
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    inert = {line for node in ast.walk(tree) for line in _inert(node)}
    found: dict[int, Statement] = {}
    following: frozenset[int] = frozenset()
    for first, lines in reversed(list(_logical_lines(source))):
        if lines[0] not in inert:
            is_silent = first.string in ("else", "finally")
            following = following if is_silent else frozenset(lines)
            found |= dict.fromkeys(lines, Statement(lines, first.start[1], following))
    for node in ast.walk(tree):  # outer functions come first
        if isinstance(node, _Function) and node.lineno in found:
            _count_by_calls(node, found)
    return dict(sorted(found.items()))


def _logical_lines(source: bytes) -> Iterator[tuple[tokenize.TokenInfo, tuple[int, ...]]]:
    """The first token of each, and its lines."""
    tokens: list[tokenize.TokenInfo] = []
    for token in tokenize.tokenize(io.BytesIO(source).readline):
        if token.type == tokenize.NEWLINE and tokens:
            lines = {line for each in tokens for line in range(each.start[0], each.end[0] + 1)}
            if any(each.type != tokenize.STRING for each in tokens):  # or it is a docstring
                yield tokens[0], tuple(sorted(lines))
            tokens = []
        elif token.type not in (*_NO_CODE, tokenize.NEWLINE):
            tokens.append(token)


def _inert(node: ast.AST) -> range:
    """What only a type checker reads."""
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
            return range(node.lineno, _end(node.body[-1]))
        case ast.FunctionDef(body=[*before, ast.Expr(ast.Constant(value))]) if value is ...:
            if len(before) == (ast.get_docstring(node) is not None):
                return range(_start(node), _end(node))
    return range(0)


def _count_by_calls(function: _Function, found: dict[int, Statement]) -> None:
    """A signature runs on import, and a declaration never. Both matter once the body runs."""
    start, last = _start(function), found[function.lineno].lines[-1]
    body = frozenset(line for line in range(last + 1, _end(function)) if line in found)
    if not body:  # it is on the same line, or only a docstring
        body = frozenset([-start])
    declarations = [node.lineno for node in _own(function) if _is_declaration(node)]
    for line in (*range(start, last + 1), *declarations):
        if line in found:
            found |= dict.fromkeys(found[line].lines, replace(found[line], witnesses=body))


def _own(node: ast.AST) -> Iterator[ast.stmt]:
    """Its statements, without those of the functions and classes in it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, _Function | ast.ClassDef | ast.expr):
            yield from _own(child)


def _is_declaration(node: ast.stmt) -> bool:
    is_bare = isinstance(node, ast.AnnAssign) and node.value is None
    return is_bare or isinstance(node, ast.Global | ast.Nonlocal)


def _start(function: _Function) -> int:
    return min(node.lineno for node in (function, *function.decorator_list))


def _end(node: ast.stmt) -> int:
    return (node.end_lineno or node.lineno) + 1
