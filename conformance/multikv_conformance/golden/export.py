"""A miniature as files, so that a port can test itself without Python."""

from pathlib import Path

import torch
from torch import Tensor

from multikv_conformance.backends.protocol.forward import model_files
from multikv_conformance.backends.protocol.messages import topology_json
from multikv_conformance.backends.protocol.tensors import tensors_bytes
from multikv_conformance.cases.script import text
from multikv_conformance.files import json_text, write_atomically
from multikv_conformance.interrupts import held_interrupts
from multikv_contract import BadInput
from multikv_contract.fields import FORMAT_VERSION
from multikv_models.checkpoints import Checkpoint
from multikv_models.checkpoints.oracle import load_oracle
from multikv_models.checkpoints.published import published_files
from multikv_models.forward import load_model
from multikv_models.miniatures import Miniature

MANIFEST = "vectors.json"
_SEQUENCES = [text(1, 40), text(2, 40)]  # no rounding can flip a top-k in them


def export(miniature: Miniature, folder: Path, tolerance: float) -> list[Path]:
    """Writes the model, its topology, and what transformers computes for some sequences."""
    with torch.no_grad():
        runs = [load_model(miniature).uncached_outputs(tokens) for tokens in _SEQUENCES]
    return _write(miniature, runs, model_files(miniature), folder, tolerance)


def export_checkpoint(checkpoint: Checkpoint, folder: Path, tolerance: float) -> list[Path]:
    """The same under the published names, and with no outputs but the logits."""
    runs = [[load_oracle(checkpoint)(tokens)] for tokens in _SEQUENCES]
    return _write(checkpoint, runs, published_files(checkpoint), folder, tolerance)


def _write(
    miniature: Miniature | Checkpoint,
    runs: list[list[Tensor]],
    model: dict[str, bytes],
    folder: Path,
    tolerance: float,
) -> list[Path]:
    *layers, logits = (torch.stack(outputs) for outputs in zip(*runs, strict=True))
    vectors = {"input_ids": torch.tensor(_SEQUENCES), "logits": logits}
    vectors |= {f"layers.{number}": layer for number, layer in enumerate(layers)}
    manifest = {
        "multikv": FORMAT_VERSION,
        "miniature": miniature.name,
        "source": "transformers",
        "tolerance": tolerance,
        "input_ids": [list(tokens) for tokens in _SEQUENCES],
        "shapes": {name: list(tensor.shape) for name, tensor in vectors.items()},
    }
    files = {
        MANIFEST: _json_bytes(manifest),
        "vectors.safetensors": tensors_bytes(vectors),
        "topology.json": _json_bytes(topology_json(miniature.topology, ["borrows"])),
        **model,
    }
    if not (folder / MANIFEST).exists():  # it may be a real model's folder
        for path in filter(Path.exists, (folder / name for name in files)):
            raise BadInput("exists, and is not from an earlier export", file=str(path))
    with held_interrupts():
        for name, content in files.items():
            write_atomically(folder / name, content)
    return [folder / name for name in files]


def _json_bytes(value: object) -> bytes:
    return f"{json_text(value)}\n".encode()
