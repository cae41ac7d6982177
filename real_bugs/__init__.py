"""Fixed bugs of real engines, put back one at a time. See docs/vllm-bugs.md and its like."""
