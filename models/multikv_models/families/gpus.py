"""The GPUs that vLLM's defaults tell apart."""

import re
from dataclasses import dataclass

from multikv_contract import BadInput


@dataclass(frozen=True)
class Gpu:
    """`capability` is 90 for compute capability 9.0, and `gib` is the memory, roughly."""

    name: str
    capability: int
    gib: int

    @property
    def generation(self) -> int:
        return self.capability // 10


H100 = Gpu("H100", 90, 80)
GPUS = (
    *(Gpu("A10", 86, 22), Gpu("A40", 86, 45), Gpu("A100", 80, 80), Gpu("A800", 80, 80)),
    *(Gpu("L4", 89, 22), Gpu("L20", 89, 45), Gpu("L40", 89, 45), Gpu("L40S", 89, 45)),
    *(H100, Gpu("H20", 90, 95), Gpu("H200", 90, 140), Gpu("H800", 90, 80), Gpu("GH200", 90, 95)),
    *(Gpu("B200", 100, 179), Gpu("B300", 103, 268), Gpu("GB200", 100, 185), Gpu("GB300", 103, 278)),
    *(Gpu("RTX3090", 86, 24), Gpu("RTX4090", 89, 24), Gpu("RTX5090", 120, 31)),
    *(Gpu("RTXPRO6000", 120, 95), Gpu("GB10", 121, 120)),
)


def gpu_named(text: str) -> Gpu:
    """
    >>> gpu_named("NVIDIA H100 80GB HBM3").name, gpu_named("rtx-pro-6000").capability
    ('H100', 120)
    """
    words = re.findall(r"[A-Z0-9]+", text.upper().replace("SPARK", " GB10"))[:12]
    runs = {"".join(words[first : first + n]) for first in range(len(words)) for n in (1, 2, 3)}
    for gpu in GPUS:
        if runs & {gpu.name, gpu.name.removeprefix("RTX")}:
            return gpu
    known = ", ".join(gpu.name for gpu in GPUS)
    raise BadInput(f"{text!r:.60} is not known; name the nearest of {known}", "gpu")
