"""A checkpoint's files, under the tensor names and config keys of the published models."""

import json

from safetensors.torch import save
from transformers.core_model_loading import revert_weight_conversion

from multikv_models.checkpoints import Checkpoint
from multikv_models.checkpoints.oracle import load_oracle


def published_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """config.json, with every default filled in, and model.safetensors."""
    oracle = load_oracle(checkpoint)
    defaults = oracle.model.config.to_dict().items()
    config = {key: value for key, value in defaults if value is not None} | dict(checkpoint.config)
    tensors = oracle.state_dict()
    if config["model_type"] == "deepseek_v4":
        del config["rope_parameters"]  # transformers' own form of the two thetas
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    tensors = revert_weight_conversion(oracle.model, tensors)
    # transformers' way back also renames this norm, which is published as it is.
    tensors = {name.replace(".attn.norm.", ".attn.kv_norm."): t for name, t in tensors.items()}
    return {
        "config.json": f"{json.dumps(config, indent=2, sort_keys=True)}\n".encode(),
        "model.safetensors": save(
            {name: tensor.contiguous().clone() for name, tensor in tensors.items()},
            metadata={"format": "pt"},
        ),
    }
