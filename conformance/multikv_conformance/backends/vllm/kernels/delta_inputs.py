"""The arguments of the delta rule, in the forms that vLLM's kernels take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from multikv_conformance.backends.vllm.kernels.batch import (
    Run,
    int32,
    offsets,
    sliced,
    state_indices,
    tokens_of,
)
from multikv_conformance.backends.vllm.kernels.call import Call

SCALE = 0.5


class Rule(NamedTuple):
    """One call's arguments, [tokens, heads, ...]. `states` are [blocks, heads, value, key]."""

    states: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor

    def of(self, runs: Sequence[Run], idle: int = 0) -> "Rule":
        """Those of these runs, and of `idle` tokens of NaN."""
        own = (sliced(each[tokens_of(runs)], each.dtype, 0, idle) for each in self[1:])
        return Rule(self.states, *own)

    def halved(self) -> "Rule":
        """The same rule with twice the heads of values, half as wide, that share their keys."""
        blocks, count, width, key_dim = self.states.shape
        states = self.states.view(blocks, 2 * count, width // 2, key_dim)
        g, beta = (each.repeat_interleave(2, dim=1) for each in (self.g, self.beta))
        return Rule(states, self.q, self.k, self.v.reshape(len(g), 2 * count, -1), g, beta)


class Heads(NamedTuple):
    """Queries and keys as a model gives them, and what the result is then to be multiplied by."""

    q: Tensor
    k: Tensor
    normalizes: bool
    factor: Tensor | float


def move(states: Tensor, runs: Sequence[Run]) -> None:
    """For a kernel that updates a block in place, as vLLM's worker moves or zeroes it first."""
    for run in runs:
        states[run.slots[-1]] = states[run.source].clone() if run.source else 0


def places_of(call: Call, states: Tensor, runs: Sequence[Run]) -> dict[str, Any]:
    """A decode updates its block. Other runs go as drafts do, with a block for each token.

    A draft starts from the block of the last accepted token of the step before.
    """
    idle, lengths = call.batch.idle, [len(run.tokens) for run in runs]
    places = {"initial_state": states, "cu_seqlens": offsets([*lengths, *call.idle_lengths()])}
    if max(lengths) == 1 and call.choose(True, False):
        move(states, runs)
        return places | {"ssm_state_indices": state_indices(runs, idle, 1)}
    move(states, [run for run in runs if not run.source])
    rows, accepted = [], []
    for run in runs:
        source = run.source or run.slots[-1]
        rows.append([*run.slots, *[0] * (max(lengths) - len(run.slots)), source])
        accepted.append(rows[-1].index(source) + 1)
    indices = int32([*rows, *[[0] * len(rows[0])] * idle])
    counts = int32([*accepted, *[1] * idle])
    return places | {"ssm_state_indices": indices, "num_accepted_tokens": counts}


def heads_of(call: Call, rule: Rule, *, may_normalize: bool = True) -> Heads:
    """Keys of length 1 are left for the kernel to make."""
    q, k = rule.q, rule.k
    lengths = q.float().norm(dim=2, keepdim=True)
    is_unit = not ((k.float().norm(dim=2) - 1).abs() > 1e-5).any() and not (lengths < 0.1).any()
    if may_normalize and is_unit and call.choose(True, True, False):
        factor = lengths.repeat_interleave(rule.v.shape[1] // q.shape[1], dim=1) / SCALE
        return Heads(q * 64, k * 16, True, factor)
    return Heads(q, k, False, 1 / SCALE)


def gates_of(log_decay: Tensor, beta: Tensor) -> dict[str, Tensor]:
    """What a kernel turns into these, as -exp(A_log) * softplus(a + dt_bias) and sigmoid(b)."""
    heads = log_decay.shape[1]
    a_log, bias = torch.linspace(-1, 1, heads), torch.linspace(2, -1, heads)
    softplus = log_decay.double().abs() / a_log.exp()
    a = softplus + (-(-softplus).expm1()).log() - bias
    b = beta.logit()
    is_narrow = b.bfloat16().float().allclose(b, rtol=0, atol=1e-5, equal_nan=True)  # as served
    return {"A_log": a_log, "dt_bias": bias, "a": a.float(), "b": b.bfloat16() if is_narrow else b}


def batched(**tensors: Tensor) -> dict[str, Tensor]:
    return {name: each[None] for name, each in tensors.items()}


def scaled(result: Tensor, heads: Heads) -> Tensor:
    return result.float() * heads.factor
