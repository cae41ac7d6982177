"""Each level, fast: the store runs Triton kernels on a GPU and numba kernels on a CPU."""

from multikv_optimized.backend import OptimizedBackend
from multikv_optimized.graph import DecodeGraph
from multikv_optimized.paths import available_paths

__all__ = ["DecodeGraph", "OptimizedBackend", "available_paths"]
