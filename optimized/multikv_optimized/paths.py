"""The three paths that the store's kernels can take, and which of them can run here."""

import os
import sys
from importlib.util import find_spec
from typing import Literal, get_args

from multikv_contract import Unsupported

Path = Literal["numba", "interpreter", "cuda"]
PATHS: tuple[Path, ...] = get_args(Path)
NAMES: dict[Path, str] = {
    "numba": "optimized (numba)",
    "interpreter": "optimized (triton, interpreted)",
    "cuda": "optimized (triton, cuda)",
}
NO_TRITON = "triton is not installed"
_TWO_MODES = "Triton's two modes need separate processes"


def available_paths() -> dict[Path, str | None]:
    """For each path, None if it can run in this process, or else the reason why it cannot."""
    return {path: obstacle(path) for path in PATHS}


def obstacle(path: Path) -> str | None:
    """Why a path cannot run in this process, or None."""
    for package in ("numba" if path == "numba" else "triton", "torch"):
        if not find_spec(package):
            return f"{package} is not installed"
    if path == "numba":
        return None
    no_gpu = _why_no_gpu()
    if path == "cuda" and no_gpu:
        return no_gpu
    if path == "interpreter" and not no_gpu:
        return f"the kernels run on this machine's GPU, and {_TWO_MODES}"
    return _wrong_mode(interpreted=path == "interpreter")


def best_path() -> Path | None:
    """The fastest path that can run."""
    by_speed: tuple[Path, ...] = ("cuda", "numba", "interpreter")
    return next((path for path in by_speed if obstacle(path) is None), None)


def ask_for_interpreter() -> None:
    """Makes Triton interpret its kernels. It decides that once, when it is first imported."""
    if reason := _wrong_mode(interpreted=True):
        raise Unsupported(f"the path 'interpreter' cannot run: {reason}")
    os.environ["TRITON_INTERPRET"] = "1"


def too_old(gpu: int) -> str | None:
    """Why this GPU cannot run the kernels, or None. Older ones have no bfloat16 and no TF32."""
    import torch

    found = torch.cuda.get_device_properties(gpu)
    if found.major >= 8:
        return None
    capability = f"compute capability {found.major}.{found.minor}"
    return f"cuda:{gpu} ({found.name}) has {capability}, and the kernels need 8.0"


def _why_no_gpu() -> str | None:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    reasons = [too_old(gpu) for gpu in range(count)] or ["there is no GPU"]
    return reasons[0] if all(reasons) else None


def _wrong_mode(*, interpreted: bool) -> str | None:
    language = sys.modules.get("triton.language")
    if language is None:
        asked = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
        return f"TRITON_INTERPRET is set, and {_TWO_MODES}" if asked and not interpreted else None
    if (type(language.sum).__name__ == "InterpretedFunction") == interpreted:
        return None
    if interpreted:
        return f"triton was imported before TRITON_INTERPRET=1 was set, and {_TWO_MODES}"
    return f"triton was imported with TRITON_INTERPRET set, and {_TWO_MODES}"
