"""The gated delta rule, beside the torch version in transformers."""

import logging
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

from benchmarks.scene import Scene, device_time, noise, require_close
from benchmarks.timing import Line, Peer, Skipped, Target, race
from multikv_contract import Backend, StateCache, StateTensor

_DIM = 128
_MODELS = (
    ("GLM-5.3-Flash", 64, _DIM, "glm5_next", "{}_kimi_delta_attention"),
    ("Qwen3.8-Flash-Next", 48, 1, "qwen4_exp", "torch_{}_gated_delta_rule"),
)


def delta(backend: Backend) -> Iterator[Line]:
    for model, heads, decays, family, pattern in _MODELS:
        try:
            module = import_module(f"transformers.models.{family}.modeling_{family}")
        except ImportError as error:
            raise Skipped(f"transformers has no {family}: {error}") from None
        logging.getLogger("transformers").setLevel(logging.ERROR)  # it would advise GPU kernels
        for requests, tokens in (12, 1), (120, 1), (1, 64), (1, 640):
            rule = getattr(module, pattern.format("chunk" if tokens > 1 else "recurrent"))
            yield from delta_lines(backend, model, heads, decays, rule, requests, tokens)


def delta_lines(
    backend: Backend, model: str, heads: int, decays: int, rule: Any, requests: int, tokens: int
) -> list[Line]:
    tensor = StateTensor(shape=(heads, _DIM, _DIM), dtype="float32")
    cache = StateCache(name="state", layer=0, block_tokens=64, tensors=(tensor,))
    scene, device = Scene(backend, cache, requests, 2 * tokens), backend.device
    shape = requests, tokens, heads
    queries, keys, values = (noise(*shape, _DIM, device=device) for _ in range(3))
    keys = torch.nn.functional.normalize(keys, dim=-1)
    log_decay = -0.1 * torch.rand(*shape, decays, device=device)
    beta = torch.rand(shape, device=device)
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
    require_close(work, ours(), theirs(state)[0].flatten(0, 1), 1e-4)
    target = Target(3, faster=True) if device == "cpu" else None
    return race(work, ours, Peer("transformers", lambda: theirs(state), target), clock=device_time)
