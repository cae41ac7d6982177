"""The interpreter's checker and corrections, on kernels that are wrong on purpose."""

import pytest
import torch

from multikv_contract import Page

tl = pytest.importorskip("triton.language")

from multikv_optimized.kernels.gpu.checker import Checker, KernelFault  # noqa: E402
from multikv_optimized.kernels.gpu.runtime import KERNELS, kernel  # noqa: E402
from multikv_optimized.kernels.layers import LAYERS  # noqa: E402

pytestmark = pytest.mark.usefixtures("interpreter")


@kernel(writes="pool")
def move(pool, given, source, target, apart, factor, FROM_POOL: tl.constexpr):
    lane = tl.arange(0, 4) + tl.program_id(0) * apart
    numbers = tl.load((pool if FROM_POOL else given) + source * factor + lane)
    tl.store(pool + target + lane, numbers)


@kernel(writes="out")
def square(out, numbers):
    cell = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    narrow = tl.load(numbers + cell).to(tl.bfloat16)
    tl.store(out + cell, tl.dot(narrow, narrow))


def run_move(**changes):
    pool = torch.zeros(32, dtype=torch.uint8)
    checker = Checker(pool)
    page = Page(offset=0, stride=12, bytes=8)
    checker.allow(read=[(page, [0, 1])], write=[(page, [1])])
    usual = {"source": 0, "target": 12, "apart": 4, "factor": 1, "FROM_POOL": True}
    with checker.watching():
        move(2, pool=pool, given=torch.zeros(8, dtype=torch.uint8), **usual | changes)
    return checker


def test_a_right_kernel_passes_and_its_bytes_are_counted():
    assert run_move().moved == {"move": 16}


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"FROM_POOL": False, "source": 1}, "reads out of bounds"),
        ({"target": 30}, "writes out of bounds"),
        ({"source": 1}, "reads a neighbour's page"),
        ({"target": 0}, "writes a neighbour's page"),
        ({"target": 13}, "writes a neighbour's page"),
        ({"apart": 3}, "races on pool"),
        ({"source": 2**16, "factor": 2**16}, "a 32-bit multiply overflows"),
    ],
)
def test_each_fault_is_found(changes, fault):
    with pytest.raises(KernelFault, match=fault):
        run_move(**changes)


@pytest.mark.parametrize(("source", "target"), [(0, 4), (4, 0)])
def test_reading_what_another_program_writes_is_a_race(source, target):
    arguments = {"source": source, "target": target, "apart": 4, "factor": 1, "FROM_POOL": True}
    with Checker().watching(), pytest.raises(KernelFault, match="races on pool"):
        move(2, pool=torch.zeros(12), given=None, **arguments)


def test_bfloat16_rounds_and_multiplies_as_in_torch():
    numbers, out = torch.randn(16, 16), torch.empty(16, 16)
    square(1, out=out, numbers=numbers)
    narrow = numbers.bfloat16().float()
    torch.testing.assert_close(out, narrow @ narrow)


def test_the_miniature_layers_pass_it_and_launch_every_kernel(interpreter):
    with Checker().watching() as checker:
        for layer in LAYERS[:3]:
            layer.rehearse(interpreter)
    assert set(checker.moved) == {one.name for one in KERNELS} - {"move", "square"}
