"""The trial of the gated delta rule."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu import peers
from benchmarks.gpu.trial import Path, Trial
from benchmarks.scene import Scene, noise
from multikv_contract import StateCache, StateTensor
from multikv_optimized import OptimizedBackend
from multikv_reference.arithmetic import delta_rule

_DIM = 128


class Recurrence(NamedTuple):
    name: str
    heads: int
    decays_by_channel: bool


def delta(model: Recurrence, requests: int, tokens: int, path: Path) -> Trial:
    """A decode goes on from a random state. A prefill starts from none."""
    backend, is_decode = OptimizedBackend(path), tokens == 1
    tensor = StateTensor(shape=(model.heads, _DIM, _DIM), dtype="float32")
    cache = StateCache(name="state", layer=0, block_tokens=64, tensors=(tensor,))
    scene, device = Scene(backend, cache, requests, 2 * tokens), backend.device
    states = scene.memory.view(torch.float32).view(-1, *tensor.shape)
    if is_decode:
        states.normal_()
    scene.begin(int(is_decode), is_decode + tokens)
    blocks = torch.from_numpy(scene.table[:, 0]).to(device)

    shape = requests * tokens, model.heads
    queries, keys, values = (noise(*shape, _DIM, device=device) for _ in range(3))
    keys = torch.nn.functional.normalize(keys, dim=-1)
    log_decay = -0.1 * torch.rand(*shape, _DIM if model.decays_by_channel else 1, device=device)
    # vLLM takes these in 16 bits, and ours takes the same numbers.
    queries, keys, values = (each.bfloat16().float() for each in (queries, keys, values))
    inputs = queries, keys, values, log_decay, torch.rand(shape, device=device)

    own = states[blocks]
    for _ in range(1 + is_decode):
        expected, own = _by_the_reference(own, *inputs)
    ours = partial(scene.store.delta, scene.location.recurrent, 0, *inputs)
    vllm = peers.delta_decode if is_decode else peers.delta_prefill
    return Trial(
        expected,
        {
            "Ours, float32": lambda: ours,
            "vLLM": partial(vllm, states.mT.contiguous(), blocks, *inputs),
        },
        (1 + is_decode) * own.nbytes + sum(each.nbytes for each in (*inputs, expected)),
        3 * _DIM * expected.numel(),
        lambda result: result.reshape(expected.shape),
    )


def _by_the_reference(states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The results, and each request's state after its last token."""
    requests, heads = states.shape[:2]
    by_token = (each.view(requests, -1, *each.shape[1:]).unbind(1) for each in inputs)
    step, results = torch.vmap(delta_rule), []
    for token in zip(*by_token, strict=True):
        query, *others = (each.flatten(0, 1) for each in token)
        states = step(states.flatten(0, 1), *others).view(requests, heads, _DIM, _DIM)
        results.append(query.view(requests, heads, 1, _DIM) @ states)
    return torch.stack(results, dim=1).view(-1, heads, _DIM), states
