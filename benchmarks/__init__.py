"""The optimized backend, timed beside its peers. Run `python -m benchmarks` in a checkout."""

import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

if find_spec("multikv_optimized") is None:
    sys.path += sorted(str(package.parent) for package in ROOT.glob("*/multikv_*"))
