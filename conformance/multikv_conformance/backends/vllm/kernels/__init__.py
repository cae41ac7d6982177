"""vLLM's Triton kernels as a store, in the interpreter. See docs/vllm.md."""
