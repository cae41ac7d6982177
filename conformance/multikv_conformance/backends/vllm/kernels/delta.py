"""The gated delta rule, on vLLM's recurrent, fused and chunked kernels, with either decay."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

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

_FLA = "vllm.third_party.flash_linear_attention.ops"
_GLM = "vllm.models.glm5next.nvidia.ops.third_party.kda.kernels"
_MAMBA = "vllm.model_executor.layers.mamba.ops"
_SCALE, _LOWER_BOUND = 0.5, -5.0
_LEAST_CHUNKED_DECAY = -8  # a chunk's sum of decays must leave a float32 digits for each


class _Rule(NamedTuple):
    """One call's arguments, [tokens, heads, ...]. `states` are [blocks, heads, value, key]."""

    states: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor

    def of(self, runs: Sequence[Run], idle: int = 0) -> "_Rule":
        """Those of these runs, and of `idle` tokens of NaN."""
        own = (sliced(each[tokens_of(runs)], each.dtype, 0, idle) for each in self[1:])
        return _Rule(self.states, *own)


class _Heads(NamedTuple):
    """Queries and keys as a model gives them, and what the result is then to be multiplied by."""

    q: Tensor
    k: Tensor
    normalizes: bool
    factor: Tensor | float


Kernel = Callable[[Call, _Rule, Sequence[Run]], Tensor]


def delta(
    call: Call,
    slot: RecurrentSlot,
    tensor: int,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decay: Tensor,
    beta: Tensor,
) -> Tensor:
    pages = call.states[slot]
    declared, count = pages.cache.tensors[tensor], call.batch.tokens
    call.require(declared.transposed, "vLLM's matrices are value-major")
    call.require("float8" not in declared.dtype, "vLLM's matrices are not fp8")
    (heads, key_dim, value_dim), is_kda = declared.shape, log_decay.shape[2] > 1
    is_square = key_dim == value_dim and key_dim & (key_dim - 1) == 0
    call.require(is_square or not is_kda, "KDA has keys and values of one power of two")
    call.require_few(count * heads * -(-value_dim // (8 if is_kda else 32)), 600)

    states = state_tensor(pages, tensor).mT
    q, k, v = (each[:count].to(states.dtype) for each in (queries, keys, values))
    decay = log_decay[:count] if is_kda else log_decay[:count, :, 0]
    rule, runs = _Rule(states, q, k, v, decay, beta[:count]), call.batch.runs(pages)
    kernels: list[Kernel] = [_glm_kda, _glm_kda, _kda] if is_kda else [_recurrent, _gating, _gating]
    is_decode = all(run.source and len(run.tokens) == 1 for run in runs)
    if is_decode and not is_kda and rule.beta.max() <= 1:
        kernels += [_packed] * 3
    if not is_decode and rule.g.min() >= _LEAST_CHUNKED_DECAY and states.dtype == torch.float32:
        kernels += [_chunked] * (1 + (max(call.batch.lengths) > 16))
    kernel, result = call.choose(*kernels), unwritten(*values.shape)
    for own in rounds(runs) if kernel in (_kda, _chunked) else [runs]:
        result[tokens_of(own)] = kernel(call, rule, own)[: len(tokens_of(own))].float()
    return result


def _recurrent(call: Call, rule: _Rule, runs: Sequence[Run]) -> Tensor:
    rule, places = rule.of(runs, call.batch.padding), _places(call, rule.states, runs)
    heads = _heads(call, rule)
    result, _ = call.kernel(f"{_FLA}.fused_recurrent:fused_recurrent_gated_delta_rule")(
        **_batched(q=heads.q, k=heads.k, v=rule.v, g=rule.g, beta=rule.beta),
        scale=_SCALE,
        use_qk_l2norm_in_kernel=heads.normalizes,
        **places,
    )
    return _scaled(result[0], heads)


def _gating(call: Call, rule: _Rule, runs: Sequence[Run]) -> Tensor:
    rule, places = rule.of(runs, call.batch.padding), _places(call, rule.states, runs)
    heads, beta_scale = _heads(call, rule), call.choose(2.0, 2.0 if rule.beta.gt(1).any() else 1.0)
    result, _ = call.kernel(f"{_FLA}.fused_sigmoid_gating:fused_sigmoid_gating_delta_rule_update")(
        **_gates(rule.g, rule.beta / beta_scale),
        **_batched(q=heads.q, k=heads.k, v=rule.v),
        scale=_SCALE,
        use_qk_l2norm_in_kernel=heads.normalizes,
        **places,
        **({"beta_scale": beta_scale} if beta_scale != 1 else {}),
    )
    return _scaled(result[0], heads)


def _packed(call: Call, rule: _Rule, runs: Sequence[Run]) -> Tensor:
    idle = call.batch.padding
    _move(rule.states, runs)
    rule = rule.of(runs, idle)
    heads, gates = _heads(call, rule), _gates(rule.g, rule.beta)
    mixed = torch.cat([each.flatten(1) for each in (heads.q, heads.k, rule.v)], dim=1)
    result = unwritten(len(mixed), 1, *rule.v.shape[1:], dtype=mixed.dtype)
    call.kernel(f"{_FLA}.fused_recurrent:fused_recurrent_gated_delta_rule_packed_decode")(
        mixed_qkv=sliced(mixed, mixed.dtype, call.choose(0, 8)),
        **gates | {name: sliced(gates[name], torch.float32, gap) for name, gap in _GATE_GAPS},
        scale=_SCALE,
        initial_state=rule.states,
        out=result,
        ssm_state_indices=state_indices(runs, idle, call.choose(1, 3)),
        use_qk_l2norm_in_kernel=heads.normalizes,
    )
    return _scaled(result[:, 0], heads)


_GATE_GAPS = (("a", 2), ("b", 5))


def _kda(call: Call, rule: _Rule, runs: Sequence[Run]) -> Tensor:
    """It has no drafts: a request starts from the first block of its row, and ends in any."""
    _move(rule.states, runs)
    rule = rule.of(runs)
    heads, longest = _heads(call, rule, shares=False), max(len(run.tokens) for run in runs)
    result, _ = call.kernel(f"{_FLA}.kda:fused_recurrent_kda")(
        **_batched(q=heads.q, k=heads.k, v=rule.v, g=rule.g, beta=rule.beta),
        scale=_SCALE,
        use_qk_l2norm_in_kernel=heads.normalizes,
        initial_state=rule.states,
        cu_seqlens=offsets([len(run.tokens) for run in runs]),
        ssm_state_indices=int32([[run.slots[-1]] * longest for run in runs]),
    )
    return _scaled(result[0], heads)


def _glm_kda(call: Call, rule: _Rule, runs: Sequence[Run]) -> Tensor:
    """As in the model, the kernel computes the decay and beta, if they are within its bounds."""
    is_bounded = rule.g.min() >= _LOWER_BOUND and rule.beta.max() <= 1
    rule, places = rule.of(runs, call.batch.padding), _places(call, rule.states, runs)
    heads, g, beta, gates = _heads(call, rule, shares=False), rule.g, rule.beta, {}
    if is_bounded:
        count, width = g.shape[1:]
        a_log, bias = torch.linspace(-1, 1, count), torch.linspace(-1, 2, count * width)
        g = (g.double() / _LOWER_BOUND).logit().float() / a_log.exp()[:, None] - bias.view(
            count, -1
        )
        gates = {"a_log": a_log, "g_bias": bias, "lower_bound": _LOWER_BOUND}
        gates |= {"compute_gate": True, "sigmoid_beta": True}
        beta = beta.logit()
    strided = {"q": heads.q, "k": heads.k, "v": rule.v, "beta": beta}
    result, _ = call.kernel(f"{_GLM}:fused_recurrent_kda", "GLM")(
        **_batched(g=g, **{n: sliced(x, x.dtype, call.choose(0, 8)) for n, x in strided.items()}),
        scale=_SCALE,
        use_qk_l2norm_in_kernel=heads.normalizes,
        **places,
        **gates,
    )
    return _scaled(result[0], heads)


def _chunked(call: Call, rule: _Rule, runs: Sequence[Run]) -> Tensor:
    """Called beneath `chunk_gated_delta_rule`, which refuses float32."""
    rule, sources = rule.of(runs), int32([run.source or run.slots[-1] for run in runs])
    is_kda = rule.g.ndim == 3
    heads = _heads(call, rule, shares=not is_kda, may_normalize=False)
    has_state = torch.tensor([run.source != 0 for run in runs])
    pool = rule.states.as_subclass(_OnDevice)
    initial = call.kernel(f"{_MAMBA}.gather_initial_states:gather_initial_states")(
        pool, sources, has_state
    )
    home = call.choose(f"{_FLA}.kda", _GLM) if is_kda else f"{_FLA}.chunk"
    name = "chunk_kda" if is_kda else "chunk_gated_delta_rule_fwd"
    results = call.kernel(f"{home}:{name}", "GLM" * (home == _GLM))(
        **_batched(q=heads.q, k=heads.k, v=rule.v, g=rule.g, beta=rule.beta),
        scale=_SCALE,
        initial_state=initial,
        output_final_state=True,
        cu_seqlens=offsets([len(run.tokens) for run in runs]),
    )
    result, final = results if is_kda else (results[1], results[3])
    call.kernel(f"{_MAMBA}.scatter_states:scatter_states")(pool, final, state_indices(runs, 0, 2))
    return _scaled(result[0], heads)


class _OnDevice(Tensor):
    """For wrappers that assert it."""

    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def _move(states: Tensor, runs: Sequence[Run]) -> None:
    """For a kernel that updates a block in place, as vLLM's worker moves or zeroes it first."""
    for run in runs:
        states[run.slots[-1]] = states[run.source].clone() if run.source else 0


def _places(call: Call, states: Tensor, runs: Sequence[Run]) -> dict[str, Any]:
    """A decode updates its block. Other runs go as drafts do, with a block for each token.

    A draft starts from the block of the last accepted token of the step before.
    """
    idle, lengths = call.batch.padding, [len(run.tokens) for run in runs]
    places = {"initial_state": states, "cu_seqlens": offsets(lengths, idle)}
    if max(lengths) == 1 and call.choose(True, False):
        _move(states, runs)
        return places | {"ssm_state_indices": state_indices(runs, idle, 1)}
    _move(states, [run for run in runs if not run.source])
    rows, accepted = [], []
    for run in runs:
        source = run.source or run.slots[-1]
        rows.append([*run.slots, *[0] * (max(lengths) - len(run.slots)), source])
        accepted.append(rows[-1].index(source) + 1)
    indices = int32([*rows, *[[0] * len(rows[0])] * idle])
    counts = int32([*accepted, *[1] * idle])
    return places | {"ssm_state_indices": indices, "num_accepted_tokens": counts}


def _heads(call: Call, rule: _Rule, *, shares: bool = True, may_normalize: bool = True) -> _Heads:
    """Equal neighbouring heads are given once. Keys of length 1 are left for the kernel to make."""
    q, k = rule.q, rule.k
    lengths = q.float().norm(dim=2, keepdim=True)
    if shares and all(_equal(x[:, ::2], x[:, 1::2]) for x in (q, k)):
        q, k = q[:, ::2].contiguous(), k[:, ::2].contiguous()
    is_unit = not ((k.float().norm(dim=2) - 1).abs() > 1e-5).any() and not (lengths < 0.1).any()
    if may_normalize and is_unit and call.choose(True, True, False):
        return _Heads(q * 64, k * 16, True, lengths / _SCALE)
    return _Heads(q, k, False, 1 / _SCALE)


def _equal(one: Tensor, other: Tensor) -> bool:
    return one.nan_to_num().equal(other.nan_to_num())


def _gates(log_decay: Tensor, beta: Tensor) -> dict[str, Tensor]:
    """What a kernel turns into these, as -exp(A_log) * softplus(a + dt_bias) and sigmoid(b)."""
    heads = log_decay.shape[1]
    a_log, bias = torch.linspace(-1, 1, heads), torch.linspace(2, -1, heads)
    softplus = log_decay.double().abs() / a_log.exp()
    a = softplus + (-(-softplus).expm1()).log() - bias
    return {"A_log": a_log, "dt_bias": bias, "a": a.float(), "b": beta.logit()}


def _batched(**tensors: Tensor) -> dict[str, Tensor]:
    return {name: each[None] for name, each in tensors.items()}


def _scaled(result: Tensor, heads: _Heads) -> Tensor:
    return result.float() * heads.factor
