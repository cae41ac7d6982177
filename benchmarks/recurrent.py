"""The gated delta rule on a CPU, beside the torch version in transformers and llama.cpp's."""

import logging
from collections.abc import Iterator
from ctypes import c_int64
from importlib import import_module
from typing import Any

import torch

from benchmarks import ggml
from benchmarks.floor import Floor
from benchmarks.scene import Scene, noise, require_close
from benchmarks.timing import Line, Peer, Skipped, Target
from multikv_contract import Backend, StateCache, StateTensor

_DIM = 128
_MODELS = (
    ("GLM-5.3-Flash", 64, _DIM, "glm5_next", "{}_kimi_delta_attention", [64]),
    ("Qwen3.8-Flash-Next", 48, 1, "qwen4_exp", "torch_{}_gated_delta_rule", [64, 640]),
)


def delta(backend: Backend) -> Iterator[Line]:
    for model, heads, decays, family, pattern, prefills in _MODELS:
        try:
            module = import_module(f"transformers.models.{family}.modeling_{family}")
        except ImportError as error:
            raise Skipped(f"transformers has no {family}: {error}") from None
        logging.getLogger("transformers").setLevel(logging.ERROR)  # it would advise GPU kernels
        for requests, tokens in (12, 1), *((1, tokens) for tokens in prefills):
            rule = getattr(module, pattern.format("chunk" if tokens > 1 else "recurrent"))
            yield from delta_lines(backend, model, heads, decays, rule, requests, tokens)
    ggml.report_absence()


def delta_lines(
    backend: Backend, model: str, heads: int, decays: int, rule: Any, requests: int, tokens: int
) -> list[Line]:
    tensor = StateTensor(shape=(heads, _DIM, _DIM), dtype="float32")
    cache = StateCache(name="state", layer=0, block_tokens=64, tensors=(tensor,))
    scene = Scene(backend, cache, requests, 2 * tokens)
    shape = requests, tokens, heads
    queries, keys, values = (noise(*shape, _DIM) for _ in range(3))
    keys = torch.nn.functional.normalize(keys, dim=-1)
    log_decay = -0.1 * torch.rand(*shape, decays)
    beta = torch.rand(shape)
    inputs = [x.flatten(0, 1) for x in (queries * _DIM**-0.5, keys, values, log_decay, beta)]

    def ours() -> torch.Tensor:
        return scene.store.delta(scene.location.recurrent, 0, *inputs)

    def theirs(state: torch.Tensor | None) -> Any:
        gates = log_decay.squeeze(3), beta
        return rule(queries, keys, values, *gates, initial_state=state, output_final_state=True)

    scene.begin(0, tokens)
    ours()
    _, state = theirs(None)
    scene.begin(tokens, 2 * tokens)
    what = f"decode, {requests} requests" if tokens == 1 else f"prefill, {tokens} tokens"
    work = f"Delta rule, {model}, {what}"
    found = ours()
    require_close(work, found, theirs(state)[0].flatten(0, 1), 1e-4)
    target = Target(5 if tokens > 1 else 3, faster=True)
    peers = [Peer("transformers", lambda: theirs(state), target)]
    if ggml.absence() is None:
        given = queries, keys, values, log_decay, beta[..., None], state.mT
        net = ggml.Operation("gated_delta_net", *given, c_int64(1))
        require_close(work, found, net.result(found), 1e-4)
        peers.append(Peer("llama.cpp", net, Target(1)))
    # Each cell of the state is multiplied by the key and by the query, and then updated.
    floor = Floor(scene.memory[-state.nbytes :], 3 * found.numel() * _DIM)
    return floor.race(work, ours, None, *peers)
