"""Bringing a step's arrays to the device without waiting for it, and keeping graphs true.

Every kernel is right for any step whose arrays have the shapes that it was launched with. So an
array that a CUDA graph captured keeps its address for good, and each later step that fits it
refreshes it in place. `begin` cannot refuse a step that does not fit, since that may be run without
the graph. It lowers a flag on the device, which the graph asserts.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from multikv_optimized.kernels.batch import ELASTIC, Array, Batch, Recipe

Need = tuple[Recipe, tuple[int, ...] | int]
"""An array with the shape that a graph captured, or a number with its bound."""


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def upload(array: Array | Tensor, device: torch.device) -> Tensor:
    """A copy of its own, on `device`."""
    if isinstance(array, Tensor):
        return array.to(device, copy=True)
    return _pinned(array, array.shape, device).to(device, non_blocking=True)


def _pinned(array: Array, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A copy that the device can fetch by itself, with zeros to the end of its last axis."""
    wide = np.zeros(shape, array.dtype)
    wide[..., : array.shape[-1]] = array
    host = torch.from_numpy(wide)
    return host.pin_memory() if device.type == "cuda" else host


def _fits(batch: Batch, need: Need) -> bool:
    recipe, captured = need
    if isinstance(captured, int):
        return bool(batch[recipe] <= captured)
    shape = tuple(batch[recipe].shape)
    if recipe[0] in ELASTIC:
        return shape[:-1] == captured[:-1] and shape[-1] <= captured[-1]
    return shape == captured


@dataclass
class _Capture:
    """What the graphs that were captured on one step need, and whether the present step has it."""

    flag: Tensor
    serves: bool = True
    needs: set[Need] = field(default_factory=set)


class Staging:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._arrays: dict[Need, Tensor] = {}
        self._captures: list[_Capture] = []
        self._capture = self._blank()

    def begin(self, batch: Batch) -> None:
        if capturing():
            raise RuntimeError("a graph cannot hold `begin`: call it before each replay")
        if self._capture.needs:
            self._captures.append(self._capture)
            self._capture = self._blank()
        needs = {need for capture in self._captures for need in capture.needs}
        met = {need for need in needs if _fits(batch, need)}
        assert not batch.room or met == needs, f"a room must fix {needs - met}"
        self._batch = batch
        self._current: dict[Recipe, Tensor] = {}
        for need in met & self._arrays.keys():
            self._refresh(need[0], self._arrays[need])
        for capture in self._captures:
            if capture.serves != (capture.needs <= met):
                capture.serves = not capture.serves
                capture.flag.fill_(capture.serves)

    def __getitem__(self, recipe: Recipe) -> Tensor:
        tensor = self._current.get(recipe)
        if capturing():
            if tensor is None:
                raise RuntimeError("run a step's operations once before capturing them")
            self._arrays[recipe, tuple(tensor.shape)] = tensor
            self._capture.needs.add((recipe, tuple(tensor.shape)))
        elif tensor is None:
            tensor = self._current[recipe] = upload(self._batch[recipe], self._device)
        return tensor

    def bound(self, recipe: Recipe) -> int:
        """A number that goes into a launch, which then serves a smaller one too."""
        number: int = self._batch[recipe]
        if capturing():
            self._capture.needs.add((recipe, number))
        return number

    def guard(self) -> None:
        """Makes a graph stop before an operation, on a step that it does not serve.

        Nothing tells where a capture starts, so each operation has its own. A room needs none.
        """
        if capturing() and not (batch := self._batch).room:
            torch._assert_async(  # a GPU takes up to 254 characters
                self._capture.flag,
                f"multikv: stale graph. It was captured on {batch.tokens} tokens in {batch.chunks}"
                f" chunks, ending by {batch.longest_request}. A step must have the same chunk"
                " lengths, as many new rows and runs, and no wider table. DecodeGraph serves more.",
            )

    def _blank(self) -> _Capture:
        """It is made beforehand, or a replay would raise the flag again."""
        return _Capture(torch.ones((), dtype=torch.bool, device=self._device))

    def _refresh(self, recipe: Recipe, tensor: Tensor) -> None:
        array = self._batch[recipe]
        if array.shape == tensor.shape:
            self._current[recipe] = tensor
        if not isinstance(array, Tensor):
            array = _pinned(array, tensor.shape, self._device)
        tensor.copy_(array, non_blocking=True)
