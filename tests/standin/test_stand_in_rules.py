"""Each rule of the stand-in for a GPU can fail."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("numba")

from gpu.standin.backend import StandIn, queueing

from multikv_optimized.kernels.gpu import rows
from multikv_optimized.kernels.gpu.runtime import Launch, _handlers


def ones(*shape, **how):
    return torch.ones(shape, device="cuda", **how)


def test_tensors_follow_their_device(gpu):
    with torch.device("cuda:1"):
        made = torch.arange(3)
    layer = torch.nn.Linear(2, 2).to("cuda")
    there = made, made[1:], made[[0]], made + torch.tensor(1), layer(ones(2)), torch.ones(1).cuda()
    assert [str(each.device) for each in there] == ["cuda:1"] * 4 + ["cuda:0"] * 2
    host = torch.ones(2)
    assert torch.as_tensor(host, device="cuda").is_cuda
    assert host.is_cpu
    assert made.cpu().numpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: ones(2) + torch.ones(2), "same device: add got cpu and cuda:0"),
        (lambda: torch.cat([ones(2), ones(2).to("cuda:1")]), "cuda:0 and cuda:1"),
        (lambda: torch.ones(2)[ones(1, dtype=torch.long)], "same device: indexing"),
        (lambda: ones(2).__setitem__([0], torch.ones(1)), "same device: index_put_"),
        (lambda: ones(2).numpy(), "is on cuda:0"),
        (lambda: np.asarray(ones(2)), "is on cuda:0"),
        (lambda: ones(2).pin_memory(), "is on cuda:0"),
        (lambda: ones(2).long() @ ones(2).long(), "no matrix product of torch.int64"),
        (lambda: torch.rand(1, generator=torch.Generator(), device="cuda"), "generator"),
    ],
)
def test_what_cuda_refuses_is_refused(gpu, action, words):
    with pytest.raises((RuntimeError, TypeError), match=words):
        action()


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[[0]],
        lambda x: torch.where(x > 0),
        lambda x: x.unique(),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: torch.tensor([1], device=x.device),
        lambda x: torch.ones(2).to(x.device, non_blocking=True),
        lambda x: x.copy_(torch.ones(2).pin_memory()),
        lambda x: x.__setitem__(slice(2), torch.ones(2)),
        lambda x: torch.cuda.synchronize(),
    ],
)
def test_an_operation_may_not_wait(gpu, action):
    action(numbers := ones(2))
    with pytest.raises(RuntimeError, match="attend waits for the device"), queueing("attend"):
        action(numbers)


@pytest.mark.parametrize(
    ("grid", "device", "words"),
    [
        ((1,), "cpu", "copy runs on cuda:0, and its memory is on cpu"),
        ((1,), "cuda:1", "copy runs on cuda:0, and its memory is on cuda:1"),
        ((1, 65536), "cuda", r"copy has the grid \(1, 65536\)"),
    ],
)
def test_a_launch_is_checked(gpu, grid, device, words):
    with queueing("begin"):
        _handlers[-1](Launch(rows.copy, (2**31 - 1, 65535), {"memory": ones(1)}))
        with pytest.raises((RuntimeError, ValueError), match=words):
            _handlers[-1](Launch(rows.copy, grid, {"memory": torch.ones(1, device=device)}))


def test_memory_is_counted(gpu):
    gpu.memory.capacity = 1000
    view = ones(200)[:1]
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        ones(100)
    del view
    assert (gpu.memory.held, gpu.memory.peak) == (0, 800)


def test_a_wait_in_the_backends_host_code_fails_the_suite(results, monkeypatch):
    from multikv_optimized.kernels.gpu.launch import TritonKernels

    backend = StandIn()
    try:
        [passed] = results(backend, "gemma-miniature/forward/short-*")
        monkeypatch.setattr(TritonKernels, "write", lambda _, cache, new: new.any().item())
        [failed] = results(backend, "gemma-miniature/forward/short-*")
    finally:
        backend.close()
    assert passed.status == "passed"
    assert "write waits for the device" in failed.finding.difference
