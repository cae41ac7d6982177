"""`--shard I/N`, as `multikv check` has it. As a plug-in, this module gives it to pytest."""

import re
from typing import Any


def shard(text: str) -> slice:
    """
    >>> "abcdefg"[shard("2/3")]
    'be'
    """
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"{text!r} is not I/N with I from 1 to N")
    return slice(int(match[1]) - 1, None, int(match[2]))


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--shard", default="1/1", metavar="I/N", help="run one part of N")


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    items[:] = items[shard(config.getoption("shard"))]
