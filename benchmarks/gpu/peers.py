"""vLLM's Triton kernels, called as its backends call them. Each function gives the call to time.

Only the kernels' own modules are imported, so vLLM's Python files and a few packages are enough.
A function raises `Skipped` if its kernel cannot be imported.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks.gpu.trial import Run
from benchmarks.timing import Skipped

# What vLLM's backends choose for their kernels. A test compares these with its own.
SEGMENTS, LEAST_UNSPLIT_PROGRAMS, ROWS_PER_SPLIT = 16, 128, 512
_ATTENTION = "vllm.v1.attention.ops"
_QWEN = "vllm.models.qwen4_exp"
_FLA = "vllm.third_party.flash_linear_attention.ops"
_GLM = "vllm.models.glm5next.nvidia.ops.third_party.kda.kernels"


class Pages(NamedTuple):
    """`blocks` are [blocks, tokens, heads, a key and its value]. Each request has `length` rows."""

    blocks: Tensor
    table: Tensor
    length: int


def unified_attention(queries: Tensor, pages: Pages) -> Run:
    attend = _kernel(f"{_ATTENTION}.triton_unified_attention:unified_attention")
    requests, (keys, values) = len(pages.table), pages.blocks.chunk(2, dim=3)
    most_split, new = LEAST_UNSPLIT_PROGRAMS // keys.shape[2], len(queries) // requests
    parts = most_split, queries.shape[1], SEGMENTS
    one = queries.new_ones((), dtype=torch.float32).expand(requests, keys.shape[2])
    quantized = _find("vllm.v1.kv_cache_interface:KVQuantMode").FP8_PER_TENSOR
    arguments = {
        "cu_seqlens_q": new * _counting(requests + 1, queries),
        "max_seqlen_q": new,
        "seqused_k": torch.full_like(pages.table[:, 0], pages.length),
        "max_seqlen_k": pages.length,
        "softmax_scale": queries.shape[2] ** -0.5,
        "causal": True,
        "window_size": (-1, -1),
        "block_table": pages.table,
        "softcap": 0,
        "q_descale": None,
        "k_descale": one,
        "v_descale": one,
        "seq_threshold_3D": most_split,
        "num_par_softmax_segments": SEGMENTS,
        "softmax_segm_output": one.new_empty(*parts, queries.shape[2]),
        "softmax_segm_max": one.new_empty(parts),
        "softmax_segm_expsum": one.new_empty(parts),
    } | ({"kv_quant_mode": quantized} if keys.element_size() == 1 else {})

    def run() -> Tensor:
        attend(queries, keys, values, out := torch.empty_like(queries), **arguments)
        return out

    return run


def latent_decode(queries: Tensor, pages: Pages, value_dim: int, chosen: Tensor | None) -> Run:
    """For `chosen` rows, the table lists their slots, as blocks of one row."""
    attend = _kernel(f"{_ATTENTION}.triton_decode_attention:decode_attention_fwd")
    (blocks, table, length), (requests, heads, dim) = pages, queries.shape
    if chosen is not None:
        size, length = blocks.shape[1], chosen.shape[1]
        table = (table.gather(1, chosen // size) * size + chosen % size).int()
        blocks = blocks.view(-1, 1, 1, dim)
    splits, one = max(length // ROWS_PER_SPLIT, 1), queries.new_ones((), dtype=torch.float32)
    lengths, lse = torch.full_like(table[:, 0], length), one.new_empty(requests, heads)
    parts = one.new_empty(requests, heads, splits, value_dim + 1)

    def run() -> Tensor:
        out = queries.new_empty(requests, heads, value_dim)
        tensors = queries, blocks, blocks[..., :value_dim], out, lse, table, lengths, parts
        attend(*tensors, splits, dim**-0.5, blocks.shape[1], k_scale=one, v_scale=one, is_mla=True)
        return out

    return run


def sparse_decode(queries: Tensor, pages: Pages, chosen: Tensor) -> Run:
    """Qwen's kernel, whose gate on the result is left wide open."""
    attend = _kernel(f"{_QWEN}.nvidia.ops.qsa:qsa_sparse_paged_attention")
    counted = torch.nn.functional.pad(chosen, (0, 1), value=chosen.shape[1]).int()
    where = counted, pages.table, _counting(len(queries), queries)
    gate = torch.full_like(queries, 64)
    return partial(attend, queries, *pages.blocks.chunk(2, dim=3), *where, False, output_gate=gate)


def selection(queries: Tensor, pages: Pages, k: int) -> Run:
    """Qwen's scores. vLLM's top-k is compiled CUDA, so torch's takes its place."""
    module = f"{_QWEN}.nvidia.ops.qsa_indexer"
    select, indexer = _kernel(f"{module}:qsa_select_paged_decode"), _find(module)
    visible = torch.full_like(pages.table[:, 0], pages.length)
    unused = visible.new_empty(len(queries), k)

    def run() -> Tensor:
        with mock.patch.object(indexer, "_topk") as ranked:
            select(queries, pages.blocks, pages.table, visible, k, 1, 1, unused)
        scores: Tensor = ranked.call_args.args[0]
        return scores[:, : pages.length].topk(k, sorted=False).indices

    return run


def delta_decode(states: Tensor, blocks: Tensor, *rule: Tensor) -> Run:
    """In place, on these `blocks` of the states. `rule` is the arguments of `Store.delta`."""
    q, k, v, g, beta = _narrowed(*rule)
    shared = {"scale": 1.0, "initial_state": states, "ssm_state_indices": blocks}
    shared["use_qk_l2norm_in_kernel"] = False
    if g.shape[2] > 1:
        step, starts = _kernel(f"{_GLM}:fused_recurrent_kda"), _counting(len(q) + 1, q)
        inputs = {"q": q[None], "k": k[None], "v": v[None], "g": g[None], "beta": beta[None]}
        return lambda: step(**inputs, **shared, cu_seqlens=starts)[0]
    packed = _kernel(f"{_FLA}.fused_recurrent:fused_recurrent_gated_delta_rule_packed_decode")
    from multikv_conformance.backends.vllm.kernels.delta_inputs import gates_of

    gates = gates_of(g[..., 0].cpu(), beta.cpu())
    shared |= {name: each.to(q.device) for name, each in gates.items()}
    shared["mixed_qkv"] = torch.cat([each.flatten(1) for each in (q, k, v)], dim=1)

    def run() -> Tensor:
        packed(**shared, out=(out := torch.empty_like(v[:, None])))
        return out

    return run


def delta_prefill(states: Tensor, blocks: Tensor, *rule: Tensor) -> Run:
    """The states come and go in a tensor of their own, and not in the pool."""
    q, k, v, g, beta = _narrowed(*rule)
    by_channel = g.shape[2] > 1
    chunked = _kernel(f"{_GLM}:chunk_kda" if by_channel else f"{_FLA}.chunk:chunk_gated_delta_rule")
    inputs = {"q": q[None], "k": k[None], "g": g.squeeze(2)[None], "beta": beta[None]}
    inputs["cu_seqlens"] = len(q) // len(blocks) * _counting(len(blocks) + 1, q)
    inputs["initial_state"] = states[blocks]

    def run() -> Any:
        values = v.clone() if by_channel else v  # KDA's result overwrites them
        return chunked(**inputs, v=values[None], scale=1.0, output_final_state=True)[0]

    return run


def _narrowed(*rule: Tensor) -> tuple[Tensor, ...]:
    return *(each.bfloat16() for each in rule[:3]), *rule[3:]


def _counting(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=beside.device)


def _kernel(path: str) -> Callable[..., Any]:
    """vLLM tunes some launches on a CUDA platform, but would import its compiled code on one."""
    function, platform = _find(path), import_module("vllm.platforms").current_platform
    from multikv_conformance.backends.vllm.device import running

    def call(*arguments: Any, **named: Any) -> Any:
        mode = nullcontext() if torch.cuda.is_available() else running()
        with mode, mock.patch.object(type(platform), "is_cuda", return_value=True):
            return function(*arguments, **named)

    return call


def _find(path: str) -> Any:
    if not getattr(find_spec("vllm"), "origin", None):
        raise Skipped("it is not installed")
    # vLLM would keep the choices of an autotuner that shared the GPU with other processes.
    os.environ["TRITON_CACHE_AUTOTUNING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    try:
        from multikv_conformance.backends.vllm import device  # only now, for it needs pydantic

        if torch.cuda.is_available():
            gpu = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
            obstacle = device.use_platform("cuda", *gpu)
        else:
            obstacle = device.set_up()
        if not obstacle:
            return device.imported(path, _QWEN)
    except Exception as error:  # beside another torch than its own, vLLM may raise anything
        obstacle = f"{type(error).__name__}: {error}"
    raise Skipped(" ".join(obstacle.split())[:200])
