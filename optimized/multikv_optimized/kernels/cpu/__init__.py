"""Threaded, vectorized kernels for a CPU, compiled by numba."""
