"""A miniature's decode step on the backend, beside transformers with its own cache."""

import logging
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks.scene import require_close
from benchmarks.timing import Line, Peer, Skipped, Target, race
from multikv_contract import Backend, Chunk, Options
from multikv_models.miniatures import MINIATURES, VOCABULARY, Miniature

_REQUESTS = 8


def decode(backend: Backend) -> Iterator[Line]:
    if backend.device != "cpu":
        raise Skipped("on a GPU a miniature would time only its launches")
    if not (find_spec("transformers") and find_spec("transformers.models.qwen4_exp")):
        raise Skipped("transformers is missing, or has not these families")
    logging.getLogger("transformers").setLevel(logging.ERROR)  # it would advise GPU kernels
    for name in "glm-miniature", "qwen-miniature", "deepseek-miniature":
        with torch.inference_mode():
            lines = _lines(backend, MINIATURES[name])
        yield from lines


def _lines(backend: Backend, miniature: Miniature) -> list[Line]:
    from multikv_models.forward.model import load_model

    model, topology = load_model(miniature), miniature.topology
    options = Options(policy="published", layout="block", memory_bytes=1 << 28, max_len=2048)
    plan = backend.plan(topology, options)
    index, allocator = backend.index(topology, plan), backend.allocator(plan, options)
    store = backend.store(topology, plan, index, torch.empty(1 << 28, dtype=torch.uint8))
    caches: dict[str, Any] = {}

    def ours(chunks: list[Chunk]) -> torch.Tensor:
        step = allocator.step(chunks)
        store.begin(step)
        return model.forward(chunks, step, index, store)

    def theirs(chunks: list[Chunk]) -> torch.Tensor:
        logits = []
        for chunk in chunks:
            ids, cache = torch.tensor([chunk.tokens]), caches.get(chunk.request)
            result = model.model(input_ids=ids, cache=cache, use_cache=True)
            caches[chunk.request] = result.past_key_values
            logits.append(model.lm_head(result.last_hidden_state[0]))
        return torch.cat(logits)

    prompts = [
        Chunk(str(number), tuple(torch.randint(VOCABULARY, (24 + number,)).tolist()))
        for number in range(_REQUESTS)
    ]
    for prompt in prompts:
        allocator.admit(prompt.request, prompt.tokens)
    decodes = [Chunk(prompt.request, prompt.tokens[:1]) for prompt in prompts]
    work = f"Decode step, {miniature.name}, {_REQUESTS} requests"
    for chunks in prompts, decodes:
        require_close(work, ours(chunks), theirs(chunks), 1e-4)
    peer = Peer("transformers", lambda: theirs(decodes), Target(5, faster=True))
    return race(work, lambda: ours(decodes), peer)
