"""Bringing a step's arrays to the device without waiting for it.

An array that a CUDA graph captured keeps its address for good, and each later step refreshes it in
place. So `begin` followed by a replay runs the new step, if its launches have the same shapes.
"""

import numpy as np
import torch
from torch import Tensor

from multikv_optimized.kernels.batch import Array, Batch, Recipe


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def upload(array: Array | Tensor, device: torch.device) -> Tensor:
    """A copy of its own, on `device`."""
    if isinstance(array, Tensor):
        return array.to(device, copy=True)
    host = torch.from_numpy(np.array(array, order="C"))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


class Staging:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._captured: dict[Recipe, dict[tuple[int, ...], Tensor]] = {}

    def begin(self, batch: Batch) -> None:
        self._batch = batch
        self._current: dict[Recipe, Tensor] = {}
        for recipe, by_shape in self._captured.items():
            array = batch[recipe]
            if (tensor := by_shape.get(tuple(array.shape))) is not None:
                self._current[recipe] = tensor.copy_(upload(array, self._device))

    def __getitem__(self, recipe: Recipe) -> Tensor:
        tensor = self._current.get(recipe)
        if capturing():
            if tensor is None:
                raise RuntimeError("run a step's operations once before capturing them")
            self._captured.setdefault(recipe, {})[tuple(tensor.shape)] = tensor
        elif tensor is None:
            tensor = self._current[recipe] = upload(self._batch[recipe], self._device)
        return tensor
