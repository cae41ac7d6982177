"""Claims, as they are written. docs/claims.md has the grammar."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from multikv_conformance.answers import COUNTS
from multikv_contract import BadInput
from multikv_contract.errors import suggestion
from multikv_models.miniatures import MINIATURES

OF_A_CACHE = ("flat", "slot", "group")
MARK = re.compile(r"multikv[ \t]*:(?!:)", re.IGNORECASE)
_COMMENT = re.compile(r"(//[/!]?<?|/\*[*!]?<?|--|[#;%])\s*$")
_VALUE = re.compile(
    r"""(?<![\w-]) (?P<what> \w+ ) (?: \( \s* (?P<cache> [^()]+? ) \s* \) )? \s* == \s*
    (?P<number> [0-9]{1,18} ) (?! \w | [.,']\d | \s*[-+*/×]\s*\d )""",
    re.VERBOSE,
)
_SUBJECT = re.compile(r"""\s*["'`]?([\w./]\S*+)(?<!:)""")
_JOINT = re.compile(r"\s*(,|,?\s*and\b|&&)\s*")
_COMPARISON = re.compile(rf"\b(?:{'|'.join(COUNTS)}|(?:{'|'.join(OF_A_CACHE)})\(.+\)) *==")
_FORM = "is no claim: write SUBJECT VALUE == NUMBER, as in 'qwen-deep num_groups == 3'"


@dataclass(frozen=True)
class Claim:
    """`what` is a count, or one of `OF_A_CACHE`. `flags` are those of `multikv plan`."""

    subject: str
    flags: tuple[str, ...]
    what: str
    cache: str | None
    number: int

    def __str__(self) -> str:
        value = f"{self.what}({self.cache})" if self.cache else self.what
        return " ".join((self.subject, *self.flags, value))


def claims_in(line: str, next_line: str, suffix: str) -> Iterator[Claim]:
    """Raises `BadInput` for whatever was meant as a claim, and is none."""
    parts = MARK.split(line)
    is_cut = re.search(r"^\s*$|\d\s*(,|,?\s*and|&&)\s*$", parts[-1])  # as by a formatter
    if is_cut and _COMPARISON.search(MARK.split(next_line)[0]):
        raise BadInput("the claim goes on in the next line; keep it on one")
    for before, text in pairwise(parts):
        comment = _COMMENT.search(before[-200:])
        is_heading = comment and comment[1] == "#" and suffix.lower() == ".md"
        if (comment and not is_heading) or _sounds_like_one(text):
            yield from _parse(text)


def _sounds_like_one(text: str) -> bool:
    """The name also stands before the command's messages, and as a key in code and in YAML."""
    first = _SUBJECT.match(text)
    if first is None:
        return False
    return first[1] in MINIATURES or first[1].endswith(".json") or "==" in text or "num_" in text


def _parse(text: str) -> list[Claim]:
    """Words may follow the last number, but no comparison, which would go unchecked."""
    values, found = [], _VALUE.search(text)
    while found:
        values.append(found)
        joint = _JOINT.match(text, found.end())
        found = joint and _VALUE.match(text, joint.end())
    try:
        words = shlex.split(text[: values[0].start()]) if values else []
    except ValueError:
        words = []
    if not words or re.search(r"[=!<>]=|\bnum_\w+ *=", text[values[-1].end() :]):
        raise BadInput(f"{text.strip()!r:.200} {_FORM}")
    for value in values:
        if value["what"] not in (OF_A_CACHE if value["cache"] else COUNTS):
            known = [*COUNTS, *(f"{word}(NAME)" for word in OF_A_CACHE)]
            hint = suggestion(value["what"], known)
            raise BadInput(f"{value['what']!r:.200} is none of {', '.join(known)}{hint}")
    subject, *flags = words
    return [Claim(subject, tuple(flags), v["what"], v["cache"], int(v["number"])) for v in values]
