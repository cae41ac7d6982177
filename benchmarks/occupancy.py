"""The programs that a decode launches, beside vLLM's Triton kernels. No kernel runs."""

from collections.abc import Iterator
from importlib.util import find_spec
from math import prod
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch

from benchmarks.scene import (
    DEEPSEEK,
    DEEPSEEK_V3,
    GLM,
    LATENT_VALUE_DIM,
    LLAMA,
    QWEN,
    Attention,
    Scene,
)
from benchmarks.timing import Line, Skipped, Target, Work
from multikv_contract import Dtype, Reading
from multikv_optimized import OptimizedBackend

if TYPE_CHECKING:
    from multikv_optimized.kernels.gpu.runtime import Launch

_LENGTH = 8192
_SHAPES: tuple[tuple[Attention, Dtype], ...] = (
    (LLAMA, "bfloat16"),
    (QWEN, "bfloat16"),
    (GLM, "bfloat16"),
    (DEEPSEEK, "float8_e4m3fn"),
    (DEEPSEEK_V3, "bfloat16"),
)


class _AtLeast(Target):
    def __str__(self) -> str:
        return f"≥ {self.bound:g}"

    def met_by(self, ratio: float) -> bool:
        return ratio >= self.bound


def launches(work: Work) -> list["Launch"]:
    """Those of ours that the work would make."""
    from multikv_optimized.kernels.gpu.runtime import intercepted

    noted: list[Launch] = []
    with intercepted(noted.append):
        work()
    return noted


def programs() -> Iterator[Line]:
    """Of ours, only those that get rows count. Of vLLM's, no more count than there are SMs."""
    if find_spec("vllm") is None:
        raise Skipped("the counts of programs stand beside vLLM's, which is not installed")
    from multikv_conformance.backends.vllm.probe import load_vllm
    from multikv_optimized.kernels.gpu.splits import H100_SMS

    version = load_vllm().version
    for model, dtype in _SHAPES:
        for requests in 1, 8:
            ours, theirs = _ours(model, dtype, requests), _vllms(model, dtype, requests, H100_SMS)
            yield Line(
                f"Triton programs, {model.name}, {dtype}, {requests} × {_LENGTH:,} tokens",
                str(ours),
                f"vLLM {version}: {theirs}" + f", on {H100_SMS} SMs" * (theirs > H100_SMS),
                [ours / min(theirs, H100_SMS)],
                _AtLeast(1),
            )


def _ours(model: Attention, dtype: Dtype, requests: int) -> int:
    scene = Scene(OptimizedBackend("interpreter"), model.cache(dtype), requests, _LENGTH)
    scene.begin(_LENGTH - 1, _LENGTH)
    readings, width = [Reading(scene.location.paged)], model.value_dim or LATENT_VALUE_DIM
    queries = _queries(model, requests)
    attend, *_ = launches(lambda: scene.store.attend(queries, readings, 1, value_dim=width))
    splits = attend.arguments["items"][:, -1]
    return prod(attend.grid) // len(splits) * int(splits.count_nonzero())


def _queries(model: Attention, requests: int) -> torch.Tensor:
    return torch.zeros(requests, model.query_heads, model.key_dim, dtype=torch.bfloat16)


def _vllms(model: Attention, dtype: Dtype, requests: int, sms: int) -> int:
    """The grid of the first kernel that its host code launches, which the second merges."""
    from multikv_conformance.backends.vllm import device

    queries = _queries(model, requests)
    keys = torch.zeros(1, model.block_tokens, model.heads, model.key_dim).to(getattr(torch, dtype))
    batch = SimpleNamespace(
        block_table=torch.zeros(requests, _LENGTH // model.block_tokens, dtype=torch.int32),
        seq_lens=torch.full((requests,), _LENGTH, dtype=torch.int32),
    )
    launcher = "triton.runtime.interpreter.GridExecutor.__call__"
    with device.running(), patch(launcher, autospec=True) as launched:
        if model.value_dim:
            _unified_attention(device.find, queries, keys, batch)
        else:
            _latent_attention(device.find, queries, keys, batch, sms)
    return int(prod(launched.call_args_list[0].args[0].grid))


def _unified_attention(find: Any, queries: torch.Tensor, keys: torch.Tensor, batch: Any) -> None:
    """With the segments that `TritonAttentionMetadataBuilder` sets aside."""
    backend = find("vllm.v1.attention.backends.triton_attn")
    requests, heads, dim = queries.shape
    segments = torch.zeros(requests, heads, backend.NUM_PAR_SOFTMAX_SEGMENTS, dim)
    backend.unified_attention(
        q=queries,
        k=keys,
        v=keys,
        out=torch.empty_like(queries),
        cu_seqlens_q=torch.arange(requests + 1, dtype=torch.int32),
        max_seqlen_q=1,
        seqused_k=batch.seq_lens,
        max_seqlen_k=_LENGTH,
        softmax_scale=1.0,
        causal=True,
        window_size=(-1, -1),
        block_table=batch.block_table,
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        seq_threshold_3D=backend.MIN_LAUNCH_GRID_SIZE_2D // keys.shape[2],
        num_par_softmax_segments=backend.NUM_PAR_SOFTMAX_SEGMENTS,
        softmax_segm_output=segments,
        softmax_segm_max=segments[..., 0],
        softmax_segm_expsum=segments[..., 0],
    )


def _latent_attention(
    find: Any, queries: torch.Tensor, keys: torch.Tensor, batch: Any, sms: int
) -> None:
    impl = object.__new__(find("vllm.v1.attention.backends.mla.triton_mla:TritonMLAImpl"))
    vars(impl).update(
        kv_lora_rank=LATENT_VALUE_DIM, scale=1.0, decode_sliding_window=None, _sm_count=sms
    )
    metadata = SimpleNamespace(decode=batch, max_seq_len=_LENGTH)
    impl.forward_mqa(queries, keys[:, :, 0], metadata, SimpleNamespace(_k_scale=torch.ones(())))
