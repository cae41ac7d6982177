"""The dilated convolution of Qwen's per-layer embeddings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from multikv_conformance.backends.vllm.kernels.batch import (
    Run,
    int32,
    offsets,
    rounds,
    tokens_of,
    unwritten,
)
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.pages import state_tensor
from multikv_conformance.backends.vllm.kernels.sparse import inputs
from multikv_contract import RecurrentSlot


def convolve(
    call: Call,
    slot: RecurrentSlot,
    tensor: int,
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    silu: bool = False,
) -> Tensor:
    """A state that moves to another block is copied there first, as by vLLM's worker."""
    pages, history = call.states[slot], weight.shape[1] - 1
    taps = torch.arange(history + 1)
    steps = (d for d in range(history, 1, -1) if history % d == 0)
    dilation = next((d for d in steps if not weight[:, taps % d != 0].any()), 1)
    call.require(dilation > 1, "the kernel is for dilated convolutions")
    call.require(silu and bias is None, "the dilated convolution has SiLU and no bias")
    kept = pages.cache.tensors[tensor]
    fits = kept.dtype in inputs.FLOATS and len(kept.shape) == 2
    call.require(fits, "the dilated convolution takes a matrix of floats")
    states = state_tensor(pages, tensor)
    values, weight = values.to(states.dtype).contiguous(), weight[:, ::dilation].contiguous()
    result, runs = unwritten(*values.shape), call.batch.runs(pages)
    launch = partial(_launch, call, values, weight, dilation, result)
    drafted = [run for run in runs if run.source and len(run.tokens) <= inputs.LONGEST_DECODE]
    if any(len(run.tokens) > 1 for run in drafted) and call.in_turn("PLE", True, True, False):
        _verify(call, launch, drafted, states)
        runs = [run for run in runs if run not in drafted]
    for own in rounds(runs):
        for run in own:
            if run.source:
                states[run.slots[-1]] = states[run.source].clone()
        for mode, is_short in (("decode", True), ("prefill", False)):
            if some := [run for run in own if (len(run.tokens) == 1) == is_short]:
                has_states = torch.tensor([run.source for run in some] + [0] * call.batch.padding)
                blocks = [run.slots[-1] for run in some]
                launch(mode, some, states, blocks, has_initial_states=has_states > 0)
    return result


def _verify(call: Call, launch: Callable[..., None], runs: Sequence[Run], states: Tensor) -> None:
    """With drafts vLLM's history is longer than the pool's, so it stands in a block apart."""
    (_, channels, history), longest = states.shape, inputs.LONGEST_DECODE
    apart = unwritten(1 + len(runs), history + longest - 1, channels, dtype=states.dtype).mT
    blocks, places = range(len(runs), 0, -1), [call.choose(*range(longest)) for _ in runs]
    for run, block, first in zip(runs, blocks, places, strict=True):
        apart[block, :, first : first + history] = states[run.source]
    accepted = int32([*places, *[0] * call.batch.padding]) + 1
    launch("spec", runs, apart, blocks, num_accepted_tokens=accepted, spec_query_len=longest)
    for run, block in zip(runs, blocks, strict=True):
        for place, slot in enumerate(run.slots):
            if slot:
                states[slot] = apart[block, :, place : place + history]


def _launch(
    call: Call,
    values: Tensor,
    weight: Tensor,
    dilation: int,
    result: Tensor,
    mode: str,
    runs: Sequence[Run],
    states: Tensor,
    blocks: Sequence[int],
    **options: Any,
) -> None:
    """The runs' tokens are gathered, or else found in the whole step by a list of them."""
    batch, tokens = call.batch, tokens_of(runs)
    listed = int32([*tokens, *range(batch.tokens, len(values))]).long()
    is_gathered, is_fused = call.choose(True, False), call.choose(True, False)
    values = values[listed] if is_gathered else values
    own = torch.zeros_like(values) if is_fused else torch.full_like(values, torch.nan)
    call.kernel("vllm.models.qwen4_exp.common.ops.ple:ple_conv", mode)(
        inputs=values,
        residual=own,
        conv_state=states,
        conv_weights=weight,
        state_indices=int32([[block, 0] for block in (*blocks, *[0] * batch.padding)])[:, 0],
        outer_residual=torch.zeros_like(values) if is_fused else None,
        mode=mode,
        dilation=dilation,
        query_start_loc=offsets([len(run.tokens) for run in runs], batch.padding),
        token_indices=None if is_gathered else listed,
        **options,
    )
    result[tokens] = (own[: len(tokens)] if is_gathered else own[tokens]).float()
