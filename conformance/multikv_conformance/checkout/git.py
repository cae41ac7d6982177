"""What git says of a work tree. No setting of the user's changes an answer."""

import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from multikv_contract import BadInput

_MAINS = [
    f"{remote}{branch}" for remote in ("upstream/", "origin/", "") for branch in ("main", "master")
]
_MISLEADING = ("GIT_DIFF_OPTS", "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_DIFF = (
    *("-c", "core.fileMode=false", "-c", "diff.autoRefreshIndex=true", "diff"),
    *("--no-color", "--no-ext-diff", "--no-textconv", "--ignore-submodules=untracked"),
)
_HUNK = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


class GitError(BadInput):
    """Git is missing, or has refused."""


@dataclass(frozen=True)
class Difference:
    """A file's `name` now, or its last one. `blob` is its text at the base, if it had one."""

    name: str
    old_name: str
    blob: str | None = None


@dataclass(frozen=True)
class Checkout:
    """`base` is an object's id, and `label` says it to people."""

    root: Path
    base: str
    label: str

    def differences(self) -> list[Difference]:
        """Committed, staged, unstaged and untracked."""
        found = {}
        words = _names(_git(self.root, *_DIFF, "--raw", "-z", "--no-abbrev", "-M", self.base, "--"))
        for header in words:
            old_mode, new_mode, blob, _, status = header[1:].split()
            old_name = next(words)
            name = next(words) if status[0] in "RC" else old_name
            is_text = old_mode.startswith("100") and new_mode != "120000"
            found[name] = Difference(name, old_name, blob if is_text else None)
        for name in _names(_git(self.root, "ls-files", "-z", "--others", "--exclude-standard")):
            found.setdefault(name, Difference(name, name))
        return [found[name] for name in sorted(found)]

    def text(self, blob: str) -> bytes:
        return _git(self.root, "cat-file", "blob", blob)

    def hunks(self, blob: str, name: str) -> Iterator[tuple[range, range]]:
        """The lines removed, and those added. An empty range starts at the line that follows."""
        options = "--text", "--unified=0", "--inter-hunk-context=0", "--indent-heuristic"
        for hunk in _HUNK.findall(_git(self.root, *_DIFF, *options, blob, "--", name)):
            yield _lines(*hunk[:2]), _lines(*hunk[2:])


def checkout_of(folder: Path, revision: str | None) -> Checkout | None:
    """None unless git tracks the folder: a release may lie, ignored, in another project's clone."""
    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return None
    if not _git(folder, "ls-files", "-z"):
        return None
    root = Path(os.fsdecode(_git(folder, "rev-parse", "--show-toplevel").removesuffix(b"\n")))
    if revision is None:
        base, words = _default_base(root)
    else:
        base, words = _commit(root, revision), revision
        if not base:
            raise BadInput(f"{revision!r} is no revision of {root}", "--base")
    return Checkout(root.resolve(), base, f"{base:.10} ({words})")


def _default_base(root: Path) -> tuple[str, str]:
    for main in _MAINS:
        if base := _answer(root, "merge-base", "HEAD", main):
            return base, f"the merge base with {main}"
    if base := _commit(root, "HEAD"):
        return base, "HEAD"
    return _answer(root, "hash-object", "-t", "tree", os.devnull), "the empty tree"


def _commit(root: Path, revision: str) -> str:
    found = _answer(root, "rev-parse", "--verify", "--end-of-options", revision)
    return found and _answer(root, "rev-list", "--max-count=1", found, "--")


def _lines(start: bytes, count: bytes) -> range:
    first = int(start) + (count == b"0")
    return range(first, first + int(count or 1))


def _names(output: bytes) -> Iterator[str]:
    return map(os.fsdecode, output.split(b"\0")[:-1])


def _answer(folder: Path, *arguments: str) -> str:
    """Empty if git has none."""
    try:
        return _git(folder, *arguments).decode().strip()
    except GitError:
        return ""


def _git(folder: Path, *arguments: str) -> bytes:
    env = {name: value for name, value in os.environ.items() if name not in _MISLEADING}
    command = ["git", "--literal-pathspecs", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise GitError(f"git cannot be run: {error.strerror}") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise GitError(f"git cannot read {folder}: {said}")
    return done.stdout
