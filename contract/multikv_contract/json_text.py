"""From a file's bytes to JSON values, however the file was saved."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from multikv_contract.errors import BadInput
from multikv_contract.limits import MAX_KEYS, MAX_LINES, MAX_NESTING, MAX_TEXT_BYTES, MAX_VALUES

_PIECE = re.compile(
    r"""
    (?P<run> (?: [^"{}]+ | "[^"\\:]*" ){1,1000} )  # no braces, and each colon follows a key
    | " [^"\\]*+ (?: \\. [^"\\]*+ )*+ "?  # any other string
    | (?P<open> \{ ) | (?P<close> \} )
    """,
    re.VERBOSE,
)


@contextmanager
def within_memory(file: str = "") -> Iterator[None]:
    """Input that is within the limits may still be too much for this process."""
    try:
        yield
    except MemoryError:
        raise BadInput("cannot be read: out of memory", file=file) from None


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with any byte-order mark or line ends."""
    try:
        with within_memory(str(path)), path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}", file=str(path)) from None
    if len(data) > MAX_TEXT_BYTES:
        raise BadInput(f"is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB", file=str(path))
    try:
        with within_memory(str(path)):
            text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        cause = f"is not {error.encoding.upper()} text (byte {error.start}); save it as UTF-8"
        raise BadInput(cause, file=str(path)) from None
    if text.count("\n") > MAX_LINES:
        raise BadInput(f"has more lines than the limit of {MAX_LINES:,}", file=str(path))
    return text


@within_memory()
def parse_json(text: str) -> object:
    """The value of a JSON text. A null field is an absent one, and a repeated key is refused.

    >>> parse_json('{"span": null, "layer": 3}')
    {'layer': 3}
    """
    count_values(text)
    if text.count(":") > MAX_KEYS:
        _count_keys(text)
    too_deep = BadInput(f"is nested deeper than the limit of {MAX_NESTING}")
    try:
        value = json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise BadInput("is empty") from None
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise BadInput(f"is not JSON: {_syntax(error)} ({line}column {error.colno})") from None
    except RecursionError:
        raise too_deep from None
    except BadInput:
        raise
    except ValueError:
        raise BadInput("holds a number with too many digits") from None
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return value
    level: list[object] = [value]
    for _ in range(MAX_NESTING):
        level = [inner for item in level for inner in _nested_in(item)]
    if level:
        raise too_deep
    return value


def read_json(path: Path) -> object:
    """The value of a JSON file."""
    try:
        return parse_json(read_text(path))
    except BadInput as error:
        raise error.in_file(str(path)) from None


def count_values(text: str) -> None:
    """Refuses a JSON text that holds too many."""
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise BadInput(f"holds more values than the limit of {MAX_VALUES:,}")


def _count_keys(text: str) -> None:
    """Before parsing, which would build a whole object first."""
    keys: list[int] = []  # of each open object
    for piece in _PIECE.finditer(text):
        if piece.lastgroup == "open":
            keys.append(0)
        elif keys and piece.lastgroup == "close":
            keys.pop()
        elif keys and piece.lastgroup == "run":
            keys[-1] += text.count(":", *piece.span())
            if keys[-1] > MAX_KEYS:
                raise BadInput(f"has an object with more keys than the limit of {MAX_KEYS:,}")


def _syntax(error: json.JSONDecodeError) -> str:
    """What is wrong, in the words of someone who typed it."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if error.msg == "Extra data" and after.startswith("{"):
        return "a second object follows the first; only a .jsonl golden file holds several"
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if after.startswith("```"):
        return "it stands in a Markdown fence"
    if after.startswith(("'", "\u201c", "\u201d")):
        return 'JSON quotes with "'
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("]", "}"))):
        return "a comma follows the last item"
    return error.msg if after else "it ends too early"


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadInput(f"the key {key!r:.200} appears twice in one object")
    if None in fields.values():
        return {key: value for key, value in pairs if value is not None}
    return fields


def _nested_in(value: object) -> list[object]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [item for item in items if type(item) is list or type(item) is dict]
