"""Capturing work as a CUDA graph does. Without a GPU, a list of launches and torch calls is one.

A replay has the numbers and the addresses of its capture, and runs none of its Python.
"""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _pinned_down(tensors):
    """The same memory, with shapes that no later call can change."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tensors)


def _again(function, arguments, options, results):
    for target, found in zip(results, tree_leaves(function(*arguments, **options)), strict=True):
        if target is not None and target.data_ptr() != found.data_ptr():
            target.copy_(found)


def _waits(function, arguments):
    if function is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return bool(_WAITS & set(function.tags))


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        assert not _waits(function, arguments), f"{function} would wait for the device"
        if function is torch.ops.aten.lift_fresh.default:
            assert not arguments[0].ndim, "a graph cannot take a tensor from the host"
        given = _pinned_down((arguments, options))
        result = function(*arguments, **options)
        if not function.is_view and torch.Tag.inplace_view not in function.tags:
            self.calls.append(partial(_again, function, *given, tree_leaves(_pinned_down(result))))
        return result

    def note(self, launch):
        for name in set(launch.kernel.writes) - {"data"}:
            launch.arguments[name].zero_()  # torch's calls do run, and read them
            self.calls.pop()
        self.calls.append(launch.run)


def capture(work, device):
    """A function that replays `work`, and gives its result."""
    from multikv_optimized.kernels.gpu import runtime, staging

    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = work()
        calls = [graph.replay]
    else:
        graph = Recording()
        with (
            patch.object(staging, "capturing", lambda: True),
            runtime.intercepted(graph.note),
            graph,
        ):
            result = work()
        calls = graph.calls

    def replay():
        for call in calls:
            call()
        return result

    return replay
