"""A miniature that an engine runs itself, from exported weights."""

from collections.abc import Sequence
from itertools import count, takewhile

import torch
from torch import Tensor

from multikv_conformance.backends.protocol.client import EngineBackend
from multikv_conformance.backends.protocol.messages import in_full
from multikv_conformance.backends.protocol.store import ask_for_tensors
from multikv_conformance.backends.protocol.tensors import tensors_bytes
from multikv_contract import Chunk, Index, Options, Plan, Store, Topology
from multikv_models.forward import load_model
from multikv_models.miniatures import VOCABULARY, Miniature


def model_files(miniature: Miniature) -> dict[str, bytes]:
    """The config, with every default filled in, and the weights."""
    model = load_model(miniature)
    return {
        "config.json": model.model.config.to_json_string(use_diff=False).encode(),
        "model.safetensors": tensors_bytes(model.state_dict()),
    }


class EngineModel:
    def __init__(self, engine: EngineBackend, miniature: Miniature, options: Options) -> None:
        self._engine, self._miniature, self._options = engine, miniature, options

    def store(self, topology: Topology, plan: Plan, index: Index, memory: Tensor) -> Store:
        """Has the engine load the model, over a store that steps can be begun on."""
        folder = self._engine.connection.folder / self._miniature.name
        if not folder.exists():
            folder.mkdir()
            for name, content in model_files(self._miniature).items():
                (folder / name).write_bytes(content)
        fields = {
            "miniature": self._miniature.name,
            "folder": str(folder),
            "options": in_full(self._options),
        }
        return self._engine.open_store("model", fields, topology, plan, index, memory)

    def outputs(self, chunks: Sequence[Chunk], pasts: Sequence[Sequence[int]]) -> list[Tensor]:
        """The outputs of as many first layers as the engine gives, and last the logits.

        `pasts` holds each request's tokens before its chunk.
        """
        batch = [in_full(c) | {"past": list(past)} for c, past in zip(chunks, pasts, strict=True)]
        output = ask_for_tensors(self._engine.connection, "forward", {"chunks": batch}, "logits")
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        names = (f"layers.{layer}" for layer in count())
        given = takewhile(lambda name: output.get(name) is not None, names)
        layers = [output.result(name, torch.float32, tokens, None) for name in given]
        return [*layers, output.result("logits", torch.float32, tokens, VOCABULARY)]
