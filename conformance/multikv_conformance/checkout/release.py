"""Telling an installed release from a copy that someone may have edited."""

import hashlib
from base64 import urlsafe_b64encode
from importlib.metadata import distributions
from pathlib import Path


def is_release(source: Path) -> bool:
    """Whether the package's Python files are just those that its installer recorded."""
    recorded = {
        source.parent / file: file.hash
        for distribution in distributions(path=[str(source.parent)])
        if f"\n{source.name}/" in "\n" + (distribution.read_text("RECORD") or "")
        for file in distribution.files or ()
        if file.parts[0] == source.name and file.suffix == ".py"
    }
    if not recorded or set(recorded) != set(source.rglob("*.py")):
        return False
    return all(
        not hash or hash.value == _digest(path, hash.mode) for path, hash in recorded.items()
    )


def _digest(path: Path, algorithm: str) -> str:
    digest = hashlib.new(algorithm, path.read_bytes()).digest()
    return urlsafe_b64encode(digest).decode().rstrip("=")
