"""Writing files whole or not at all, and JSON that diffs well."""

import json
import os
import shutil
from pathlib import Path

from multikv_conformance.interrupts import held_interrupts
from multikv_conformance.machine import MachineError
from multikv_contract import Case
from multikv_contract.formats import to_json
from multikv_contract.sequences import SequenceCase

_WIDTH = 120
_dumps = json.JSONEncoder(check_circular=False).encode
_STREAMS = (Path("/dev"), Path("/dev/fd"))


def write_atomically(path: Path, content: str | bytes) -> None:
    """Whenever the process dies, the file is the old one or the new one.

    A device or a pipe, such as /dev/stdout, cannot be replaced, and is simply written.
    """
    data = content.encode(errors="replace") if isinstance(content, str) else content
    try:
        if path.parent in _STREAMS or (path.exists() and not path.is_file()):
            with path.open("ab") as stream:
                stream.write(data)
        else:
            with held_interrupts():
                _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise MachineError(f"cannot be written: {error.strerror}", file=str(path)) from None


def _replace(target: Path, data: bytes) -> None:
    if target.exists():
        target.open("ab").close()  # a read-only file is refused, as any other program would
    elif not target.parent.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name:.50}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def case_text(case: Case | SequenceCase) -> str:
    """The text of a .json golden file."""
    return json_text(to_json(case)) + "\n"


def json_text(value: object, indent: str = "") -> str:
    """Whatever fits in a line stays on one, and so does any list of numbers.

    >>> print(json_text({"a": [1, 2], "b": "x" * 120}).replace("x" * 120, "..."))
    {
      "a": [1, 2],
      "b": "..."
    }
    """
    if type(value) is int:
        return str(value)
    deeper = indent + "  "
    if isinstance(value, dict) and not {dict, list}.isdisjoint(map(type, value.values())):
        items = [f"{_dumps(key)}: {json_text(item, deeper)}" for key, item in value.items()]
    elif isinstance(value, list) and not {int, float}.issuperset(map(type, value)):
        items = [json_text(item, deeper) for item in value]
    else:
        return _dumps(value)
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    if len(indent) + sum(map(len, items)) + 2 * len(items) <= _WIDTH:
        return opening + ", ".join(items) + closing
    return f"{opening}\n{deeper}" + f",\n{deeper}".join(items) + f"\n{indent}{closing}"
