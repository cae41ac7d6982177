"""Importing whichever SGLang Python finds. No version is checked."""

import logging
import os
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from multikv_conformance.backends.sglang.absent import stand_in
from multikv_contract import BadInput
from multikv_optimized.paths import ask_for_interpreter

_HOW = "`./nox -s sglang` installs one; to use your own, put its python/ folder on PYTHONPATH"


@cache
def load_sglang() -> tuple[str, Path]:
    """Its version and its folder."""
    spec = find_spec("sglang")
    if spec is None or spec.origin is None:  # any folder called sglang is a namespace package
        raise BadInput(f"SGLang is not installed. {_HOW}", "--backend")
    ask_for_interpreter()
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = __package__  # and none of its own is imported
    import_module("transformers")  # first, or it would take the stand-ins for real packages
    stand_in()
    logging.getLogger("sglang").setLevel(logging.CRITICAL)
    folder = Path(spec.origin).parent
    logging.getLogger().addFilter(lambda line: not Path(line.pathname).is_relative_to(folder))
    with warnings.catch_warnings(action="ignore"):
        import_module("multikv_conformance.backends.sglang.scheduler")
    return import_module("sglang").__version__, folder
