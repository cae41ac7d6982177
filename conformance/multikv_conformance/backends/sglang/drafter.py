"""A speculative worker whose drafts are a chain, and right as far as the workload says."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.eagle_info import EagleDraftInput
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from sglang.srt.speculative.spec_utils import (
    commit_mamba_states_after_verify,
    prepare_mamba_track_for_verify,
)


class Drafter(BaseSpecWorker):  # type: ignore[misc]
    """To the scheduler it is EAGLE's worker or NGRAM's.

    `propose` gives each request's tokens to verify, and then those that it keeps of them.
    `verified` is called once SGLang has chosen the states to keep.
    """

    propose: Callable[[Any], tuple[list[list[int]], list[list[int]]]]
    verified: Callable[[list[int]], None]

    def __init__(self, target: Any) -> None:
        super().__init__()
        self._target_worker, self._draft_worker = target, None
        self.model_runner = target.model_runner
        self.speculative_num_draft_tokens = get_spec().speculative_num_draft_tokens

    def forward_batch_generation(self, batch: Any, on_publish: Any = None, **_: Any) -> Any:
        if batch.forward_mode.is_decode():
            result, kept = self._verify(batch)
        else:
            result = self.target_worker.forward_batch_generation(batch)
            result.new_seq_lens = batch.seq_lens.clone()
            kept = [[token] for token in result.next_token_ids.tolist()]
        if on_publish:
            on_publish(result.new_seq_lens)
        result.next_draft_input = self._next_input(kept, result.new_seq_lens)
        return result

    def _verify(self, batch: Any) -> tuple[Any, list[list[int]]]:
        width, (proposed, kept) = self.speculative_num_draft_tokens, self.propose(batch)
        positions = batch.seq_lens[:, None] + torch.arange(width)
        rows = batch.req_to_token_pool.req_to_token
        batch.forward_mode = ForwardMode.TARGET_VERIFY
        batch.input_ids = torch.tensor(proposed).flatten()
        batch.out_cache_loc = rows[batch.req_pool_indices[:, None], positions].flatten().long()
        prepare_mamba_track_for_verify(batch)
        batch.spec_info = NgramVerifyInput(
            draft_token=batch.input_ids,
            positions=positions.flatten(),
            draft_token_num=width,
            custom_mask=torch.empty(0),
        )
        output = self.target_worker.forward_batch_generation(batch, is_verify=True).logits_output
        counts = torch.tensor([len(tokens) for tokens in kept], dtype=torch.int32)
        places = torch.arange(positions.numel()).view(-1, width)
        accepted = torch.where(torch.arange(width) < counts[:, None], places, -1)
        commit_mamba_states_after_verify(self.target_worker, batch, counts, accepted, width)
        self.verified(counts.tolist())
        batch.forward_mode = ForwardMode.DECODE
        if batch.return_logprob:
            output.next_token_logprobs = torch.zeros(len(kept), width)
        result = GenerationBatchResult(
            logits_output=output,
            next_token_ids=self._padded(kept),
            accept_lens=counts,
            new_seq_lens=batch.seq_lens + counts,
            speculative_num_draft_tokens=width,
        )
        return result, kept

    def _next_input(self, kept: list[list[int]], lengths: Any) -> Any:
        if self.model_runner.spec_algorithm.is_ngram():
            return NgramVerifyInput(
                draft_token_num=self.speculative_num_draft_tokens,
                new_seq_lens=lengths,
                accept_tokens=self._padded(kept),
                accept_lens=torch.tensor([len(tokens) for tokens in kept], dtype=torch.int32),
            )
        last = torch.tensor([tokens[-1] for tokens in kept])
        return EagleDraftInput(
            bonus_tokens=last, topk_p=torch.ones(len(kept), 1), topk_index=last[:, None]
        )

    def _padded(self, kept: list[list[int]]) -> Any:
        width = self.speculative_num_draft_tokens
        return torch.tensor([(each + [0] * width)[:width] for each in kept]).flatten()
