"""A deployment as `vllm serve` states it: its flags, its defaults and its start-up log."""
