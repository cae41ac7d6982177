"""Weights that make cache faults visible, the same on every machine.

The default initialization hides faults: states decay at once, and sinks, pooling biases and the
PLE convolution are zero.
"""

import math
import zlib

import numpy as np
import torch
from torch import Tensor, nn


def seed_weights(model: nn.Module, seed: int, layers: int) -> None:
    """Draws each parameter from its own name, so that adding a tensor changes no other."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.arange(tensor.shape[1]))
    random = np.random.RandomState()  # numpy promises never to change its stream
    for name, parameter in model.named_parameters():
        random.seed([seed, zlib.crc32(name.encode())])
        noise = torch.from_numpy(random.standard_normal(parameter.shape))
        if any(f".{output}" in name for output in ("o_proj", "out_proj", "o_b_proj", "down_proj")):
            noise *= min(1.0, 4 / layers) ** 0.5  # or depth would amplify rounding errors
        parameter.requires_grad_(False).copy_(_shaped(name, parameter, noise))


def _shaped(name: str, default: Tensor, noise: Tensor) -> Tensor:
    last = name.rpartition(".")[2]
    if last == "A_log":
        return 0.1 * noise
    if last == "dt_bias":
        return -4.5 + 0.3 * noise  # a state keeps most of itself for tens of tokens
    if last in ("sinks", "position_bias", "index_kpool_compress_ape") or "embed" in name:
        return noise
    if default.dim() <= 1:
        return default + 0.1 * noise  # norms, biases and scales start at a constant
    return noise / math.sqrt(default.shape[-1])
