"""The gated delta rule, on vLLM's recurrent, fused and chunked kernels, with either decay."""

from collections.abc import Callable, Sequence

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
from multikv_conformance.backends.vllm.kernels.delta_inputs import (
    SCALE,
    Rule,
    batched,
    gates_of,
    heads_of,
    move,
    places_of,
    scaled,
)
from multikv_conformance.backends.vllm.kernels.pages import state_tensor
from multikv_contract import RecurrentSlot

_FLA = "vllm.third_party.flash_linear_attention.ops"
_GLM = "vllm.models.glm5next.nvidia.ops.third_party.kda.kernels"
_MAMBA = "vllm.model_executor.layers.mamba.ops"
_LOWER_BOUND = -5.0
_LEAST_CHUNKED_DECAY = -8  # a chunk's sum of decays must leave a float32 digits for each


Kernel = Callable[[Call, Rule, Sequence[Run]], Tensor]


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
    rule, runs = Rule(states, q, k, v, decay, beta[:count]), call.batch.runs(pages)
    kernels: list[Kernel] = [_glm_kda, _kda] if is_kda else [_gating, _recurrent]
    is_decode = all(run.source and len(run.tokens) == 1 for run in runs)
    if is_decode and not is_kda and rule.beta.max() <= 1:
        kernels += [_packed]
    if is_decode and not is_kda and states.dtype == torch.float32:
        kernels += [_scan]
    if not is_decode and rule.g.min() >= _LEAST_CHUNKED_DECAY and states.dtype == torch.float32:
        kernels += [_chunked]
    kernel = call.in_turn(f"{pages.cache.name} {is_decode}", *kernels)
    result = unwritten(*values.shape)
    if not is_kda and heads > 1 and value_dim % 2 == 0 and count <= 16 and call.choose(True, False):
        rule = rule.halved()
    for own in rounds(runs) if kernel in (_kda, _chunked) else [runs]:
        tokens = tokens_of(own)
        result[tokens] = kernel(call, rule, own)[: len(tokens)].reshape(-1, heads, value_dim)
    return result


def _recurrent(call: Call, rule: Rule, runs: Sequence[Run]) -> Tensor:
    rule, places = rule.of(runs, call.batch.idle), places_of(call, rule.states, runs)
    heads = heads_of(call, rule)
    result, _ = call.kernel(f"{_FLA}.fused_recurrent:fused_recurrent_gated_delta_rule")(
        **batched(q=heads.q, k=heads.k, v=rule.v, g=rule.g, beta=rule.beta),
        scale=SCALE,
        use_qk_l2norm_in_kernel=heads.normalizes,
        **places,
    )
    return scaled(result[0], heads)


def _gating(call: Call, rule: Rule, runs: Sequence[Run]) -> Tensor:
    rule, places = rule.of(runs, call.batch.idle), places_of(call, rule.states, runs)
    heads = heads_of(call, rule)
    beta_scale = 2.0 if rule.beta.gt(1).any() else call.choose(1.0, 2.0)
    result, _ = call.kernel(f"{_FLA}.fused_sigmoid_gating:fused_sigmoid_gating_delta_rule_update")(
        **gates_of(rule.g, rule.beta / beta_scale),
        **batched(q=heads.q, k=heads.k, v=rule.v),
        scale=SCALE,
        use_qk_l2norm_in_kernel=heads.normalizes,
        **places,
        **({"beta_scale": beta_scale} if beta_scale != 1 else {}),
    )
    return scaled(result[0], heads)


def _packed(call: Call, rule: Rule, runs: Sequence[Run]) -> Tensor:
    idle = call.batch.idle
    move(rule.states, runs)
    rule = rule.of(runs, idle)
    heads, gates = heads_of(call, rule), gates_of(rule.g, rule.beta)
    mixed = torch.cat([each.flatten(1) for each in (heads.q, heads.k, rule.v)], dim=1)
    gates |= {
        name: sliced(gates[name], gates[name].dtype, gap) for name, gap in (("a", 2), ("b", 5))
    }
    result = unwritten(len(mixed), 1, *rule.v.shape[1:], dtype=mixed.dtype)
    call.kernel(f"{_FLA}.fused_recurrent:fused_recurrent_gated_delta_rule_packed_decode")(
        mixed_qkv=sliced(mixed, mixed.dtype, call.choose(0, 8)),
        **gates,
        scale=SCALE,
        initial_state=rule.states,
        out=result,
        ssm_state_indices=state_indices(runs, idle, call.choose(1, 3)),
        use_qk_l2norm_in_kernel=heads.normalizes,
    )
    return scaled(result[:, 0], heads)


def _scan(call: Call, rule: Rule, runs: Sequence[Run]) -> Tensor:
    """Two steps of Mamba2's decode: one decays the state and reads it by the key, one adds."""
    idle, (_, count, width, key_dim) = call.batch.idle, rule.states.shape
    rule, targets = rule.of(runs, idle), state_indices(runs, idle, call.choose(1, 3))

    def step(x: Tensor, dt: Tensor, rate: float, reader: Tensor, **blocks: Tensor) -> Tensor:
        result, bias = unwritten(*x.shape), torch.linspace(0, 1, count)[:, None]
        call.kernel(f"{_MAMBA}.mamba_ssm:selective_state_update")(
            rule.states,
            x,
            dt=(dt[..., None] - bias).expand_as(x),
            A=torch.full((count, 1, 1), rate).expand(count, width, key_dim),
            B=rule.k,
            C=reader,
            D=torch.zeros(count, 1).expand(count, width),
            dt_bias=bias.expand(count, width),
            out=result,
            **blocks,
        )
        return result

    sources = int32([*(run.source for run in runs), *[0] * idle])
    moving = {"state_batch_indices": sources, "dst_state_batch_indices": targets}
    held = step(torch.zeros_like(rule.v), -rule.g, -1.0, rule.k, **moving)
    return step(rule.v - held, rule.beta, 0.0, rule.q, state_batch_indices=targets)


def _kda(call: Call, rule: Rule, runs: Sequence[Run]) -> Tensor:
    """It has no drafts: a request starts from the first block of its row, and ends in any."""
    move(rule.states, runs)
    rule = rule.of(runs)
    heads, longest = heads_of(call, rule), max(len(run.tokens) for run in runs)
    result, _ = call.kernel(f"{_FLA}.kda:fused_recurrent_kda")(
        **batched(q=heads.q, k=heads.k, v=rule.v, g=rule.g, beta=rule.beta),
        scale=SCALE,
        use_qk_l2norm_in_kernel=heads.normalizes,
        initial_state=rule.states,
        cu_seqlens=offsets([len(run.tokens) for run in runs]),
        ssm_state_indices=int32([[run.slots[-1]] * longest for run in runs]),
    )
    return scaled(result[0], heads)


def _glm_kda(call: Call, rule: Rule, runs: Sequence[Run]) -> Tensor:
    """As in the model, the kernel computes the decay and beta, if they are within its bounds."""
    is_bounded = rule.g.min() >= _LOWER_BOUND and rule.beta.max() <= 1
    rule, places = rule.of(runs, call.batch.idle), places_of(call, rule.states, runs)
    heads, g, beta, gates = heads_of(call, rule), rule.g, rule.beta, {}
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
        **batched(g=g, **{n: sliced(x, x.dtype, call.choose(0, 8)) for n, x in strided.items()}),
        scale=SCALE,
        use_qk_l2norm_in_kernel=heads.normalizes,
        **places,
        **gates,
    )
    return scaled(result[0], heads)


def _chunked(call: Call, rule: Rule, runs: Sequence[Run]) -> Tensor:
    """Called beneath `chunk_gated_delta_rule`, which refuses float32."""
    rule, sources = rule.of(runs), int32([run.source or run.slots[-1] for run in runs])
    is_kda = rule.g.ndim == 3
    heads = heads_of(call, rule, may_normalize=False)
    has_state = torch.tensor([run.source != 0 for run in runs])
    pool = rule.states.as_subclass(_OnDevice)
    initial = call.kernel(f"{_MAMBA}.gather_initial_states:gather_initial_states")(
        pool, sources, has_state
    )
    home = call.choose(f"{_FLA}.kda", _GLM) if is_kda else f"{_FLA}.chunk"
    name = "chunk_kda" if is_kda else "chunk_gated_delta_rule_fwd"
    results = call.kernel(f"{home}:{name}", "GLM" * (home == _GLM))(
        **batched(q=heads.q, k=heads.k, v=rule.v, g=rule.g, beta=rule.beta),
        scale=SCALE,
        initial_state=initial,
        output_final_state=True,
        cu_seqlens=offsets([len(run.tokens) for run in runs]),
    )
    result, final = results if is_kda else (results[1], results[3])
    call.kernel(f"{_MAMBA}.scatter_states:scatter_states")(pool, final, state_indices(runs, 0, 2))
    return scaled(result[0], heads)


class _OnDevice(Tensor):
    """For wrappers that assert it."""

    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
