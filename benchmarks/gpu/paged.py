"""Trials on a paged cache: attention, selection, writes and gathers."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu import peers
from benchmarks.gpu.trial import PRECISIONS, Path, Run, Sides, Trial
from benchmarks.scene import LATENT_VALUE_DIM, Attention, Scene, noise
from multikv_contract import Dtype, Pooling, Reading, Selection
from multikv_optimized import OptimizedBackend


class _Filled:
    """The same rows in a store of each precision, in a step that computes the last `new` tokens."""

    def __init__(
        self, model: Attention, dtype: Dtype, requests: int, length: int, new: int, path: Path
    ) -> None:
        backends = {side: OptimizedBackend(path, precision=one) for side, one in PRECISIONS.items()}
        self.scenes = {
            side: Scene(backend, model.cache(dtype), requests, length)
            for side, backend in backends.items()
        }
        self.scene = self.scenes["Ours, float32"]
        self.device = self.scene.memory.device.type
        rows = noise(
            requests * length, model.width, dtype=getattr(torch, dtype), device=self.device
        )
        for scene in self.scenes.values():
            scene.begin(0, length)
            scene.store.write(scene.location.paged, rows)
            scene.begin(length - new, length)
        self.row_bytes = rows[0].nbytes
        self.rows = rows.bfloat16().view(requests, length, model.heads, -1)
        blocks = self.scene.memory.view(rows.dtype).view(
            -1, model.block_tokens, *self.rows.shape[2:]
        )
        table = torch.from_numpy(self.scene.table).to(self.device)
        self.pages = peers.Pages(blocks, table, length)

    def queries(self, *shape: int) -> Tensor:
        return noise(*shape, dtype=torch.bfloat16, device=self.device)


def attention(
    model: Attention, dtype: Dtype, requests: int, length: int, path: Path, *, new: int, k: int = 0
) -> Trial:
    """`new` is 1 for a decode, and `length` for a prefill. With `k`, a decode reads k rows."""
    filled, scale = _Filled(model, dtype, requests, length, new, path), model.key_dim**-0.5
    queries = filled.queries(requests * new, model.query_heads, model.key_dim)
    rows, chosen, selection = filled.rows, None, None
    if k:
        draws = torch.rand(requests, length, device=filled.device)
        chosen = draws.topk(k).indices.sort().values
        selection = Selection(chosen.int(), torch.full_like(chosen[:, 0], k, dtype=torch.int32))
        rows = rows.take_along_dim(chosen[..., None, None], dim=1)
    value_dim = model.value_dim or LATENT_VALUE_DIM
    keys = rows[..., : model.key_dim].transpose(1, 2).contiguous()
    values = keys[..., :value_dim]
    if model.value_dim:
        values = rows[..., model.key_dim :].transpose(1, 2).contiguous()

    def ours(scene: Scene) -> Run:
        readings = [Reading(scene.location.paged, selection)]
        return lambda: scene.store.attend(queries, readings, scale, value_dim=value_dim)

    if not model.value_dim:
        vllm = partial(peers.latent_decode, queries, filled.pages, value_dim, chosen)
    elif chosen is not None:
        vllm = partial(peers.sparse_decode, queries, filled.pages, chosen)
    else:
        vllm = partial(peers.unified_attention, queries, filled.pages)
    by_request = queries.float().chunk(requests), keys[:, None], values[:, None]
    with sdpa_kernel(SDPBackend.MATH):
        results = [_sdpa(q, k.float(), v.float())() for q, k, v in zip(*by_request, strict=True)]
    expected = torch.cat(results).reshape(len(queries), -1)
    pairs = requests * (rows.shape[1] if new == 1 else new * (new + 1) // 2)
    return Trial(
        expected,
        {side: partial(ours, scene) for side, scene in filled.scenes.items()}
        | {"vLLM": vllm, "torch": partial(_sdpa, queries, keys, values)},
        rows.shape[:2].numel() * filled.row_bytes + queries.nbytes + 2 * expected.numel(),
        pairs * model.query_heads * (model.key_dim + value_dim),
        lambda result: result.reshape(expected.shape),
    )


def _sdpa(queries: Tensor, keys: Tensor, values: Tensor) -> Run:
    """Keys and values are [requests, heads, rows, dim]. The result is a view, token by token."""
    requests, heads, _, dim = keys.shape
    if len(queries) == requests:  # a group's heads as the query length, as on a CPU
        folded = queries.view(requests, heads, -1, dim)
        return lambda: scaled_dot_product_attention(folded, keys, values)
    by_head = queries.unflatten(0, (requests, -1)).transpose(1, 2)  # type: ignore[no-untyped-call]
    causal = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    return lambda: causal(by_head, keys, values).transpose(1, 2)


def selection(
    model: Attention, dtype: Dtype, requests: int, length: int, path: Path, *, k: int, weighs: bool
) -> Trial:
    """The sides are compared by the scores of their rows, as rounding may swap two close ones."""
    filled = _Filled(model, dtype, requests, length, 1, path)
    queries, keys = filled.queries(requests, model.query_heads, model.key_dim), filled.rows[:, :, 0]
    weights = (
        filled.queries(requests, 1, model.query_heads)
        if weighs
        else torch.ones_like(queries[:, None, :, 0])
    )
    scores = (weights.float() @ (queries.float() @ keys.float().mT).relu())[:, 0]

    def ours(scene: Scene) -> Run:
        wide = weights[:, 0].float()
        given = queries.float() if scene is filled.scene else queries
        return lambda: scene.store.select(scene.location.paged, given, wide, k).rows

    def plain() -> Tensor:
        return (weights @ (queries @ keys.mT).relu())[:, 0].topk(k, sorted=False).indices

    sides: Sides = {side: partial(ours, scene) for side, scene in filled.scenes.items()}
    if not weighs:
        sides["vLLM"] = partial(peers.selection, queries, filled.pages, k)
    return Trial(
        scores.topk(k).values,
        sides | {"torch": lambda: plain},
        requests * (length * filled.row_bytes + 4 * k) + queries.nbytes,
        length * queries.numel(),
        lambda rows: scores.gather(1, rows.long()).sort(descending=True).values,
    )


def write(model: Attention, dtype: Dtype, requests: int, length: int, path: Path) -> Trial:
    """Float32 rows take the place of others."""
    filled = _Filled(model, dtype, requests, length, length, path)
    scene, (blocks, table, _) = filled.scene, filled.pages
    given = filled.rows.float().flip(1).view(requests * length, -1)

    def run() -> Tensor:
        scene.store.write(scene.location.paged, given)
        return blocks

    return Trial(
        given,
        {"Ours, float32": lambda: run},
        given.nbytes + len(given) * filled.row_bytes,
        read=lambda pool: pool.float()[table].view_as(given),
    )


def gather(model: Attention, dtype: Dtype, requests: int, length: int, path: Path) -> Trial:
    """Every row comes back as float32."""
    filled = _Filled(model, dtype, requests, length, 1, path)
    scene, rows = filled.scene, filled.rows.flatten(2)
    newest, whole = rows[:, -1].to(filled.pages.blocks.dtype).contiguous(), Pooling(1, again=length)
    expected = rows.float().flatten(0, 1)
    return Trial(
        expected,
        {"Ours, float32": lambda: partial(scene.store.pool, scene.location.paged, newest, whole)},
        expected.nbytes + len(expected) * filled.row_bytes,
    )
