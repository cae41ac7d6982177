"""Triton kernels for a CUDA GPU, which also run in Triton's interpreter."""
