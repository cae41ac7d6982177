"""GLM's convolution for prefills, which gives queries, keys and values as three planes."""

import torch
from torch import Tensor

from multikv_conformance.backends.vllm.kernels.batch import (
    int32,
    offsets,
    rounds,
    sliced,
    tokens_of,
    unwritten,
)
from multikv_conformance.backends.vllm.kernels.call import Call
from multikv_conformance.backends.vllm.kernels.pages import state_tensor
from multikv_conformance.backends.vllm.kernels.sparse import inputs
from multikv_contract import RecurrentSlot

_CONVOLVE = "vllm.models.glm5next.nvidia.ops.kda_prefill_conv:causal_conv1d_planar"
_PLANES, _WIDTH, _NARROWEST = 3, 4, 16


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
    pages, idle = call.states[slot], call.batch.padding
    kept = pages.cache.tensors[tensor]
    fits = kept.dtype in inputs.FLOATS and kept.shape[1:] == (_WIDTH - 1,)
    fits &= kept.shape[0] % (_PLANES * _NARROWEST) == 0
    call.require(fits and not inputs.decode_length(call.batch), "the kernel takes GLM's prefills")
    states, result = state_tensor(pages, tensor), unwritten(*values.shape)
    for runs in rounds(call.batch.runs(pages)):
        for run in runs:
            if run.source:
                states[run.slots[-1]] = states[run.source].clone()
        planes = call.kernel(_CONVOLVE)(
            sliced(values[tokens_of(runs)], states.dtype, 8),
            weight.to(states.dtype).contiguous(),
            None if bias is None else bias.to(states.dtype).contiguous(),
            states,
            offsets([len(run.tokens) for run in runs], idle),
            int32([[run.slots[-1], 0] for run in runs] + [[0, 0]] * idle)[:, 0],
            torch.tensor([run.source for run in runs] + [0] * idle) > 0,
            activation="silu" if silu else None,
        )
        result[tokens_of(runs)] = planes.transpose(0, 1).flatten(1).float()
    return result
