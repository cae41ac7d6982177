"""vLLM's side of the GPU benchmark, in the interpreter."""

import pytest
from benchmarks.gpu import peers
from benchmarks.gpu.cases import cases
from benchmarks.gpu.line import measure

from multikv_conformance.backends.vllm import device

WITH_VLLM = [case for case in cases(tiny=True)[::3] if case.rivals or "Qwen" in case.model]
WITH_VLLM.append(cases(tiny=True)[-3])


@pytest.mark.parametrize("case", WITH_VLLM, ids=lambda case: case.work)
def test_vllms_kernel_agrees(real_vllm, case):
    line = measure(case, "interpreter", timed=False)
    assert line.failures == []
    assert "vLLM" in line.seconds


def test_the_kernels_are_split_as_vllms_backends_split_them(real_vllm):
    plain = device.find("vllm.v1.attention.backends.triton_attn")
    assert plain.NUM_PAR_SOFTMAX_SEGMENTS == peers.SEGMENTS
    assert plain.MIN_LAUNCH_GRID_SIZE_2D == peers.LEAST_UNSPLIT_PROGRAMS
    splits = device.find("vllm.v1.attention.backends.mla.triton_mla:_compute_num_kv_splits")
    for rows in 512, 2048, 8192:
        assert splits(rows, 132) == rows // peers.ROWS_PER_SPLIT
