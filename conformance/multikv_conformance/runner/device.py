"""A device that a check has broken.

After some errors, such as an illegal access, CUDA fails every later call of the process. They would
all seem to be new failures, and any smaller case would seem to reproduce the first.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from multikv_conformance.backends.candidate import Candidate
from multikv_conformance.verdict.finding import Finding, Mismatch
from multikv_contract import Level, Unsupported

_LASTING = re.compile(
    r"\b(CUDA|HIP)\b.{0,40}(illegal (memory access|instruction|address)|device-side assert"
    r"|misaligned address|launch (failure|timed out)|hardware stack error|uncorrectable ECC"
    r"|invalid (program counter|address space))"
)
_RULE = "A backend's kernels leave the device usable."
_ADVICE = "CUDA reports such an error late; with CUDA_LAUNCH_BLOCKING=1 its launch raises it"
_broken: dict[str, str] = {}  # a device, and the check that broke it


@contextmanager
def guarding_device(candidate: Candidate, level: Level, check: str) -> Iterator[None]:
    """Fails the check that breaks the backend's device, and skips those that need it afterwards."""
    if level in ("plan", "index"):
        yield
        return
    if is_broken(candidate):
        raise Unsupported(f"the device is unusable since {_broken[_device(candidate)]} failed")
    try:
        yield
    except Mismatch as failure:
        if _LASTING.search(failure.finding.difference) or _lasting_error(candidate):
            _broken[_device(candidate)] = check
            failure.finding = replace(failure.finding, log=(*failure.finding.log, _ADVICE))
        raise
    except Unsupported:
        _require_usable(candidate, level, check)
        raise
    _require_usable(candidate, level, check)


def is_broken(candidate: Candidate) -> bool:
    return bool(_broken) and _device(candidate) in _broken


def _device(candidate: Candidate) -> str:
    """One whose pool is the CPU's may still have a device to itself, as a served engine does."""
    device = candidate.backend.device
    return candidate.name if device == "cpu" else device.partition(":")[0]


def _require_usable(candidate: Candidate, level: Level, check: str) -> None:
    """A kernel whose result nobody read can have failed unseen."""
    if error := _lasting_error(candidate):
        _broken[_device(candidate)] = check
        raise Mismatch(Finding(level, "error", error, _RULE, log=(_ADVICE,)))


def _lasting_error(candidate: Candidate) -> str:
    """Waits for the device, and gives its spare memory back to the other workers."""
    if not (device := candidate.backend.device).startswith("cuda"):
        return ""
    import torch

    with suppress(AssertionError):  # torch has no CUDA
        try:
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
        except RuntimeError as error:
            if _LASTING.search(str(error)):
                return f"{type(error).__name__}: {str(error).splitlines()[0]}"
    return ""
