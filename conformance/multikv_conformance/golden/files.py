"""Writing files whole or not at all, and JSON that diffs well."""

import json
import os
import shutil
from pathlib import Path

from multikv_contract import BadInput, Case
from multikv_contract.formats import to_json

_WIDTH = 120


def write_atomically(path: Path, content: str | bytes) -> None:
    """Whenever the process dies, the file is the old one or the new one."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise BadInput(f"cannot be written: {error.strerror}", file=str(path)) from None
    finally:
        if temporary.parent.is_dir():
            temporary.unlink(missing_ok=True)


def case_text(case: Case) -> str:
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
    line, deeper = json.dumps(value), indent + "  "
    if len(indent) + len(line) <= _WIDTH:
        return line
    if isinstance(value, dict) and any(isinstance(v, (dict, list)) for v in value.values()):
        items = [f"{json.dumps(key)}: {json_text(item, deeper)}" for key, item in value.items()]
    elif isinstance(value, list) and not all(isinstance(item, (int, float)) for item in value):
        items = [json_text(item, deeper) for item in value]
    else:
        return line
    return f"{line[0]}\n{deeper}" + f",\n{deeper}".join(items) + f"\n{indent}{line[-1]}"
