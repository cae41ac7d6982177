"""Copies of an engine's source with one bug in them, or none."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from multikv_conformance.backends.llama_cpp.build import cache_folder
from real_bugs.listing import Bug


@contextmanager
def linked_copy(release: Path, bug: Bug | None) -> Iterator[Path]:
    """A folder of links to the files of `release`, and the edited file in the place of its own."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(
            release,
            folder,
            copy_function=lambda source, target: Path(target).symlink_to(source),
            ignore=shutil.ignore_patterns("__pycache__"),
            dirs_exist_ok=True,
        )
        if bug is not None:
            text = bug.edited(release)
            Path(folder, bug.file).unlink()
            Path(folder, bug.file).write_text(text, "utf-8")
        yield Path(folder)


@contextmanager
def lasting_copy(release: Path, bug: Bug | None) -> Iterator[Path]:
    """The same folder every time, so that its build is kept. Only files that differ are written.

    Those get a new time, without which a build would keep the last bug.
    """
    folder = cache_folder() / f"bugs-{hashlib.sha256(bytes(release)).hexdigest()[:12]}"
    with FileLock(folder.with_suffix(".lock")):
        shutil.copytree(
            release,
            folder,
            copy_function=_copy_if_different,
            ignore=shutil.ignore_patterns("__pycache__", ".git"),
            dirs_exist_ok=True,
        )
        for path in folder.rglob("*"):
            if path.is_file() and not (release / path.relative_to(folder)).exists():
                path.unlink()
        if bug is None:
            yield folder
            return
        (folder / bug.file).write_text(bug.edited(release), "utf-8")
        try:
            yield folder
        finally:
            shutil.copy(release / bug.file, folder / bug.file)


def _copy_if_different(source: str, target: str) -> None:
    if not Path(target).exists() or Path(target).read_bytes() != Path(source).read_bytes():
        shutil.copy(source, target)
