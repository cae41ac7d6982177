"""A trace as JSON lines."""

import io
import json
from collections.abc import Iterator
from itertools import count
from typing import cast

from multikv_contract import BadInput, trace
from multikv_contract.formats import check_version, from_json, to_json
from multikv_contract.json_text import parse_json
from multikv_contract.limits import MAX_TEXT_BYTES

RECORD = cast(type[trace.Record], trace.Record)


def line_of(record: trace.Record) -> str:
    return json.dumps(to_json(record)) + "\n"


def read_records(file: io.BufferedReader, name: str) -> Iterator[tuple[int, trace.Record | None]]:
    """Each record and its line, as they arrive. A last line that was cut off gives None."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    text = io.TextIOWrapper(file, encoding, errors="replace")
    for number in count(1):
        if not (line := text.readline(MAX_TEXT_BYTES + 1)):
            return
        try:
            if line.strip():
                yield number, _record(line)
        except BadInput as error:
            raise error.in_file(f"{name}:{number}") from None


def _record(line: str) -> trace.Record | None:
    if len(line) > MAX_TEXT_BYTES:
        raise BadInput(f"is longer than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    try:
        value = parse_json(line.strip())
    except BadInput:
        if line.endswith("\n") or not line.startswith("{") or _is_closed(line):
            raise
        return None
    if "\N{REPLACEMENT CHARACTER}" in line:
        raise BadInput("is not UTF-8, UTF-16 or UTF-32")
    if isinstance(value, dict) and value.get("op") == "trace":
        check_version(value, "multikv")
    return from_json(RECORD, value)


def _is_closed(line: str) -> bool:
    return line.count("{") <= line.count("}")
