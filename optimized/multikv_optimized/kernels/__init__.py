"""The store's kernels: `cpu` holds numba's and `gpu` Triton's. docs/kernels.md is their guide."""
