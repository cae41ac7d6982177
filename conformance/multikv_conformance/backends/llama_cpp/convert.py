"""The checkpoints as float32 GGUF files, made once by a checkout's own converter."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

import multikv_models
from multikv_conformance.backends.llama_cpp.build import cache_folder, require_files
from multikv_conformance.machine import blame_machine
from multikv_contract import BadInput, Unsupported
from multikv_models.checkpoints import CHECKPOINTS

_CONVERTER = Path(__file__).with_name("converter.py")


def convert(source: Path, name: str) -> Path:
    """The GGUF file of one of `CHECKPOINTS`. The first call converts them all.

    Raises `Unsupported` for a family that the converter does not know.
    """
    source = source.resolve()
    require_files(source, "conversion/__init__.py", "gguf-py/gguf/__init__.py")
    folder = cache_folder() / f"gguf-{_digest(source)}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            _convert_all(source, folder)
    if not (folder / f"{name}.gguf").exists():
        (architecture,) = CHECKPOINTS[name].config["architectures"]
        raise Unsupported(f"this llama.cpp's converter does not know {architecture}")
    return folder / f"{name}.gguf"


def _digest(source: Path) -> str:
    """Of the converter, and of all that decides the checkpoints' bytes: making them needs torch."""
    models = Path(multikv_models.__file__).parent
    files = [
        *sorted(source.glob("conversion/**/*.py")),
        *sorted(source.glob("gguf-py/gguf/**/*.py")),
        *sorted(models.glob("checkpoints/*.py")),
        models / "forward" / "weights.py",
        _CONVERTER,
    ]
    checkpoints = [(each.name, each.config, each.seed) for each in CHECKPOINTS.values()]
    digest = hashlib.sha256(json.dumps([checkpoints, version("transformers")]).encode())
    for path in files:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _convert_all(source: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        made = Path(scratch, "gguf")
        made.mkdir()
        # No Python file of the checkout's is compiled into it, and nothing is fetched.
        command = [sys.executable, "-B", "-P", str(_CONVERTER), str(source), str(made)]
        path = os.pathsep.join(sys.path)
        env = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, env=env, capture_output=True, errors="replace", check=False)
        if done.returncode:
            said = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
            blame_machine(said)
            raise BadInput(f"its converter fails: {said}", file=str(source))
        made.rename(folder)
