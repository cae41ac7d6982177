"""The Triton kernels on a GPU, timed beside their peers. Run `python -m benchmarks.gpu`."""
