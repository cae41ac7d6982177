"""The causal convolution, on vLLM's kernels for prefills, decodes and drafts.

They update one block in place. So, as in vLLM's worker, a state is first copied to the block that
will keep it.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from multikv_conformance.backends.vllm import device
from multikv_conformance.backends.vllm.kernels.batch import (
    Run,
    int32,
    offsets,
    rounds,
    sliced,
    state_indices,
    tokens_of,
    unwritten,
)
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.pages import state_tensor
from multikv_contract import RecurrentSlot

_OPS = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
_METADATA = "vllm.v1.attention.backends.utils:compute_causal_conv1d_metadata"
_MOST_VERIFIED = 8


class _Convolution(NamedTuple):
    states: Tensor
    values: Tensor
    options: dict[str, Any]

    def inputs(self, call: Call, runs: Sequence[Run], *, is_varlen: bool = True) -> Tensor:
        values, idle = self.values[tokens_of(runs)], call.batch.idle
        gap = call.gap(len(values) + idle if is_varlen else 0)
        return sliced(values, self.states.dtype, gap, idle)


def convolve(
    call: Call,
    slot: RecurrentSlot,
    tensor: int,
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    silu: bool = False,
) -> Tensor:
    pages = call.states[slot]
    declared = pages.cache.tensors[tensor]
    call.require(len(declared.shape) == 2, "causal_conv1d has one axis of channels")
    call.require(weight.shape[1] <= 7, "causal_conv1d is at most 7 wide")
    call.require("float8" not in declared.dtype, "causal_conv1d keeps no fp8")
    call.require_few(len(values))
    states = state_tensor(pages, tensor)
    options = {
        "weight": weight.to(states.dtype).contiguous(),
        "bias": None if bias is None else bias.to(states.dtype).contiguous(),
        "activation": "silu" if silu else None,
    }
    conv, result = _Convolution(states, values, options), unwritten(*values.shape)
    runs = call.batch.runs(pages)
    short = [run for run in runs if run.source and len(run.tokens) <= _MOST_VERIFIED]
    as_drafts = call.choose(False, any(len(run.tokens) > 1 for run in short), True, False)
    if short and as_drafts:
        result[tokens_of(short)] = _verify(call, conv, short).float()
        runs = [run for run in runs if run not in short]
    for own in rounds(runs):
        for run in own:
            if run.source:
                states[run.slots[-1]] = states[run.source].clone()
        decodes = [run for run in own if run.source and len(run.tokens) == 1]
        decodes = decodes if decodes == own else call.choose(decodes, [])
        prefills = [run for run in own if run not in decodes]
        for some, kernel in ((decodes, _decode), (prefills, _prefill)):
            if some:
                result[tokens_of(some)] = kernel(call, conv, some)[: len(tokens_of(some))].float()
    return result


def _prefill(call: Call, conv: _Convolution, runs: Sequence[Run]) -> Tensor:
    idle = call.batch.idle
    starts = offsets([*(len(run.tokens) for run in runs), *call.idle_lengths()])
    metadata = None
    if call.choose(True, True, False):
        made = call.fitted(device.find(_METADATA), "")(starts, device=starts.device)
        names = ("nums_dict", "batch_ptr", "token_chunk_offset_ptr")
        metadata = SimpleNamespace(**dict(zip(names, made, strict=True)))
    result: Tensor = call.kernel(f"{_OPS}:causal_conv1d_fn")(
        conv.inputs(call, runs).T,
        conv_states=conv.states,
        query_start_loc=starts,
        cache_indices=state_indices(runs, idle, call.choose(1, 3)),
        has_initial_state=torch.tensor([*(run.source != 0 for run in runs), *[False] * idle]),
        metadata=metadata,
        **conv.options,
    )
    return result.T


def _decode(call: Call, conv: _Convolution, runs: Sequence[Run]) -> Tensor:
    idle, varlen = call.batch.idle, {}
    if call.choose(True, False, False):
        varlen = {"query_start_loc": offsets([1] * len(runs), idle), "max_query_len": 1}
    result: Tensor = call.kernel(f"{_OPS}:causal_conv1d_update", "varlen" * bool(varlen))(
        conv.inputs(call, runs, is_varlen=bool(varlen)),
        conv.states,
        conv_state_indices=state_indices(runs, idle, call.choose(1, 3)),
        **conv.options,
        **varlen,
    )
    return result


def _verify(call: Call, conv: _Convolution, runs: Sequence[Run]) -> Tensor:
    """With drafts vLLM keeps a longer history in one block, for which the pool has no room.

    After n accepted tokens the state is that history from its nth column. So the state goes into a
    block apart at one such place, and every state that the step saves is taken from its place.
    """
    states, lengths = conv.states, [len(run.tokens) for run in runs]
    (_, channels, history), idle = states.shape, call.batch.idle
    longest = max(lengths) + call.choose(0, 2)
    shape = (1 + len(runs), channels, history + longest - 1)
    apart = unwritten(*shape, dtype=states.dtype)
    apart = apart.mT.contiguous().mT if states.stride(1) == 1 else apart
    accepted = [call.choose(*range(1, longest + 1)) for _ in runs]
    blocks = call.shuffled(range(1, len(apart)))
    for run, block, count in zip(runs, blocks, accepted, strict=True):
        apart[block, :, count - 1 : count - 1 + history] = states[run.source]
    result: Tensor = call.kernel(f"{_OPS}:causal_conv1d_update", "drafts")(
        conv.inputs(call, runs),
        apart,
        conv_state_indices=int32([[block, 0, 0] for block in (*blocks, *[0] * idle)])[:, 0],
        num_accepted_tokens=int32([*accepted, *[1] * idle]),
        query_start_loc=offsets(lengths, idle),
        max_query_len=longest,
        **conv.options,
    )
    for run, block in zip(runs, blocks, strict=True):
        for place, slot in enumerate(run.slots):
            if slot:
                states[slot] = apart[block, :, place : place + history]
    return result[: sum(lengths)]
