"""Fixed bugs of vLLM, put back one at a time. See docs/vllm-bugs.md."""
