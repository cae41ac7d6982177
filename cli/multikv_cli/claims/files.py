"""The lines that may hold a claim."""

import json
import os
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from multikv_cli.claims.syntax import MARK
from multikv_contract import BadInput

_HEAD_BYTES = 4096
_LIST = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")


def files_under(paths: Iterable[Path]) -> list[Path]:
    """Each file once. One that is named is read even if git ignores it."""
    found: dict[str, Path] = {}
    for path in paths:
        for file in sorted(filter(Path.is_file, _walk(path))) if path.is_dir() else [path]:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _walk(folder: Path) -> Iterator[Path]:
    """All of a folder that git does not know, or ignores as a whole."""
    # A hook gets these from git, and they would make `folder` the root of the work tree.
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
    with suppress(OSError):
        listed = subprocess.run(_LIST, cwd=folder, env=env, capture_output=True).stdout
        if listed:
            return (folder / os.fsdecode(name) for name in listed.split(b"\0")[:-1])
    return (path for path in folder.rglob("*") if ".git" not in path.relative_to(folder).parts)


def marked_lines(file: Path) -> list[tuple[int, str, str]]:
    """Each between its number and the next line. A binary file has none, and is hardly read."""
    try:
        with file.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
            encoding = json.detect_encoding(head)
            if "\0" in head.decode(encoding, "replace"):
                return []
            text = (head + stream.read()).decode(encoding, "replace")
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}", file=str(file)) from None
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n") if MARK.search(text) else []
    pairs = enumerate(pairwise([*lines, ""]), start=1)
    return [(number, line, after) for number, (line, after) in pairs if MARK.search(line)]
