"""The folder of wheels that travels with the checkout, and the environment that uses it."""

import os
import platform
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / "gpu-wheels"
LABEL = "made-for.txt"
PREPARE = "./nox -s gpu_wheels"


class Unready(Exception):
    """No stage can run here."""


def label(python: str, processor: str) -> str:
    return f"Python {python} on {processor}"


def unpack(wheels: Path, into: Path) -> None:
    """With no such folder, the machine's own packages must do."""
    if not wheels.exists():
        return
    python, processor = "{}.{}".format(*sys.version_info), platform.machine()
    again = f"run `{PREPARE} -- --python {python} --processor {processor}` where there is a network"
    path = wheels / LABEL
    try:
        if (made_for := path.read_text("utf-8").strip()) != label(python, processor):
            raise Unready(f"{wheels}: is for {made_for}; {again}")
        for path in sorted(wheels.glob("*.whl")):
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(into)
    except (OSError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or error
        raise Unready(f"{path}: cannot be unpacked: {cause}; {again}") from None


def environment(unpacked: Path, *, rehearsal: bool) -> dict[str, str]:
    """The checkout comes first on the path, then the wheels, then what the machine has."""
    sources = sorted(package.parent for package in ROOT.glob("*/multikv_*"))
    folders = [*map(str, (ROOT, *sources, unpacked)), os.environ.get("PYTHONPATH", "")]
    kept = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return kept | {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        **({"CUDA_VISIBLE_DEVICES": ""} if rehearsal else {}),
    }
