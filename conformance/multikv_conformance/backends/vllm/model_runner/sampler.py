"""The stand-in sampler and drafter. The workload says what they give."""

from types import SimpleNamespace
from typing import Any

import torch

from multikv_conformance.backends.vllm.device import find
from multikv_conformance.backends.vllm.model_runner.gpu import GPU, Idle

_Output = find("vllm.v1.worker.gpu.sample.output:SamplerOutput")
_counts = find("vllm.v1.worker.gpu.input_batch:get_num_sampled_and_rejected")


class Sampler(Idle):
    """`coming` has each request's next tokens. vLLM's kernel drops those of a partial prefill."""

    penalties_state = SimpleNamespace(output_bin_counts=None)

    def __init__(self, req_states: Any, **_: Any) -> None:
        self._requests = req_states
        self.coming: dict[str, list[int]] = {}

    def __call__(self, _: Any, batch: Any, *__: Any) -> Any:  # type: ignore[override]
        rows = [self.coming[name] or [0] for name in batch.req_ids]
        width = max(map(len, rows))
        tokens = torch.tensor([row + [-1] * (width - len(row)) for row in rows], device=GPU)
        lengths = torch.tensor([len(row) for row in rows], dtype=torch.int32, device=GPU)
        prefills = self._requests.prefill_len.gpu
        counts = _counts(lengths, batch.seq_lens, batch.cu_num_logits, batch.idx_mapping, prefills)
        return _Output(tokens, None, None, *counts)


class Drafter(Idle):
    """It has no cache. Its drafts are filled in when the workload says how many are right."""

    supports_mm_inputs = enable_adaptive_verification = False

    def __init__(self, config: Any, *_: Any) -> None:
        self._drafts = config.num_speculative_tokens
        self.attn_groups: list[Any] = []

    def propose(self, input_batch: Any, *_: Any, **__: Any) -> torch.Tensor:
        return torch.zeros(input_batch.num_reqs, self._drafts, dtype=torch.int64, device=GPU)


class NoLogprobs(Idle):
    def compute_prompt_logprobs(self, *_: Any) -> dict[str, Any]:
        return {}

    compute_prompt_token_id_logprobs = compute_prompt_logprobs
