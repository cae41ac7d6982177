"""The benchmark's lines, most important first."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from benchmarks.gpu import paged
from benchmarks.gpu.recurrent import Recurrence, delta
from benchmarks.gpu.trial import Case
from benchmarks.scene import DEEPSEEK, DEEPSEEK_V3, GLM, LLAMA, QWEN, Attention
from multikv_contract import Dtype

KINDS = ("decode", "sparse", "delta", "select", "prefill", "rows", "chunked")
_FP8: Dtype = "float8_e4m3fn"
_DENSE: tuple[tuple[Attention, Dtype], ...] = (
    *((LLAMA, "bfloat16"), (QWEN, "bfloat16"), (GLM, "bfloat16")),
    *((DEEPSEEK, _FP8), (DEEPSEEK_V3, "bfloat16"), (LLAMA, _FP8)),
)
_SELECTED = {QWEN: 2048, GLM: 2048, DEEPSEEK: 512}
_INDEXER_HEADS, _INDEXER_DIM, _KEPT = {QWEN: 4, GLM: 32, DEEPSEEK: 64}, 128, 512
_RECURRENT = Recurrence(QWEN.name, 48, False), Recurrence(GLM.name, 64, True)


def cases(*, tiny: bool) -> list[Case]:
    """`tiny` ones are the same lines with few requests, rows and heads, for the interpreter."""
    every = [*_paged(tiny), *_recurrent(tiny)]
    return sorted(every, key=lambda case: KINDS.index(case.kind))


def _sizes(tiny: bool) -> tuple[tuple[int, ...], int, int]:
    """The numbers of requests, the rows of each in a decode, and a prefill's tokens in all."""
    return ((1, 2, 3), 128, 96) if tiny else ((1, 8, 64), 8192, 4096)


def _paged(tiny: bool) -> Iterator[Case]:
    (batches, length, prompt), fewer = _sizes(tiny), 32 if tiny else 1
    for (real, dtype), requests in product(_DENSE, batches):
        heads = min(real.heads, 2)
        model = replace(real, heads=heads, query_heads=2 * heads) if tiny else real
        name, size = f"{model.name}, {dtype}", f"{requests} × {length:,}"
        decode = partial(paged.attention, model, dtype, requests, length, new=1)
        yield Case("decode", name, size, decode, ("vLLM", "torch"))
        if real in _SELECTED:
            k = _SELECTED[real] // fewer
            yield Case("sparse", name, f"{size}, top {k:,}", partial(decode, k=k), ("vLLM",))
            indexer = Attention(real.name, _INDEXER_HEADS[real], 1, _INDEXER_DIM, None, 64)
            select = partial(paged.selection, indexer, dtype, requests, length)
            select = partial(select, k=_KEPT // fewer, weighs=real is not QWEN)
            yield Case("select", name, f"{size}, top {_KEPT // fewer}", select)
        if model.value_dim and dtype != _FP8:
            new = prompt // requests
            prefill = partial(paged.attention, model, dtype, requests, new, new=new)
            yield Case("prefill", name, f"{requests} × {new:,}", prefill)
        if real in (GLM, DEEPSEEK) and requests == batches[1]:
            for move in paged.write, paged.gather:
                trial = partial(move, model, dtype, requests, length)
                yield Case("rows", name, f"{move.__name__} {size}", trial)


def _recurrent(tiny: bool) -> Iterator[Case]:
    batches, _, prompt = _sizes(tiny)
    for real, requests in product(_RECURRENT, batches):
        model, new = real._replace(heads=2) if tiny else real, prompt // requests
        rule = partial(delta, model, requests)
        yield Case("delta", model.name, f"{requests} × 1", partial(rule, 1), ("vLLM",))
        yield Case("chunked", model.name, f"{requests} × {new:,}", partial(rule, new))
