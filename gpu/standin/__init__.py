"""A stand-in for a GPU: the path `cuda` runs its host code, under CUDA's rules, on the CPU."""
