"""The interpreter's checker and corrections, on kernels that are wrong on purpose."""

from pathlib import Path

import pytest
import torch

from multikv_contract import Page

triton = pytest.importorskip("triton")
tl = triton.language

from multikv_optimized.kernels.gpu.checker import Checker, KernelFault  # noqa: E402
from multikv_optimized.kernels.gpu.interpreter import corrected  # noqa: E402
from multikv_optimized.kernels.gpu.runtime import KERNELS, kernel  # noqa: E402
from multikv_optimized.kernels.layers import deepseek, glm, qwen  # noqa: E402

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
    layers = (
        glm("glm", "float32", 6, heads=4, dim=32, index=8, k=4, state=(2, 16)),
        qwen("qwen", "float32", 4, heads=4, dim=16, index=(32, 12), k=4, state=(48, 2, 12)),
        deepseek("deepseek", "float32", 4, heads=4, dim=16, index=(32, 8), k=4, heavy=16),
    )
    with Checker().watching() as checker:
        for layer in layers:
            layer.rehearse(interpreter, earlier=0)
    assert set(checker.moved) == {one.name for one in KERNELS} - {"move", "square"}


exp = tl.exp


@triton.jit
def copy(out, given, start, apart, stride):
    lane = tl.arange(0, 4) + tl.program_id(0) * apart
    tl.store(out + lane, tl.load(given + start * stride + lane))  # the line of copy


def line_of(comment):
    lines = Path(__file__).read_text().splitlines()
    return 1 + next(n for n, line in enumerate(lines) if line.endswith(f"# {comment}"))


@pytest.mark.parametrize(
    ("start", "apart", "stride", "fault"),
    [
        (1, 4, 1, "reads out of bounds, 4 bytes past given"),
        (
            2**15,
            4,
            2**16,
            "reads .* before given, after a 32-bit multiply overflows",
        ),
        (0, 3, 1, r"races on out: it writes what program \(0, 0, 0\) writes"),
    ],
)
def test_anyones_fault_names_the_kernel_the_argument_and_the_line(start, apart, stride, fault):
    where = f"copy, program .*, test_kernel_checker.py:{line_of('the line of copy')}: "
    with Checker().watching(), pytest.raises(KernelFault, match=where + fault):
        copy[(2,)](torch.zeros(8), torch.zeros(8), start, apart, stride)


def test_a_race_between_views_of_other_widths_is_found():
    memory = torch.zeros(64, dtype=torch.uint8)
    with Checker().watching(), pytest.raises(KernelFault, match="races on given: it reads"):
        copy[(2,)](memory[21:], memory.view(torch.int32), 0, 4, 1)


@triton.jit
def scatter(out, places, values):
    lane = tl.arange(0, 4)
    tl.store(out + tl.load(places + lane), tl.load(values + lane))


def test_lanes_may_store_to_one_address_only_if_they_agree():
    out, places = torch.zeros(2), torch.tensor([0, 1, 1, 0])
    with Checker().watching():
        scatter[(1,)](out, places, torch.tensor([5.0, 6, 6, 5]))
        assert out.tolist() == [5, 6]
        with pytest.raises(KernelFault, match="two of its lanes"):
            scatter[(1,)](out, places, torch.tensor([5.0, 6, 7, 5]))


@triton.heuristics({"TWICE": lambda arguments: arguments["out"].numel() > 1})
@triton.autotune([triton.Config({"LANES": 4}), triton.Config({"LANES": 8})], key=[])
@triton.jit
def idioms(out, addresses, count, far: tl.int64, stride, TWICE: tl.constexpr, LANES: tl.constexpr):
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    given = tl.load(addresses).to(tl.pointer_type(tl.float32))
    for row in range(2):
        back = (far * 2**20 + row.to(tl.int64)) % 2**40  # 2^20 × 2^20 wraps in 32 bits
        numbers = exp(tl.load(given + lane)) * (2 if TWICE else 1) + (far * 2**20 > 0)
        tl.store(out + lane * stride + back, numbers)
    tl.atomic_add(count, 1)


def test_the_idioms_of_real_kernels_raise_no_alarm():
    given, out, count = torch.randn(8), torch.zeros(8, 5), torch.zeros(1, dtype=torch.int32)
    grid = lambda arguments: (len(arguments["out"]) // arguments["LANES"],)  # noqa: E731
    with Checker().watching(), Checker().watching() as inner:
        idioms[grid](out[:, 1:3], torch.tensor([given.data_ptr()]), count, 2**20, 5)
    torch.testing.assert_close(out[:, 1:3], (2 * given.exp() + 1)[:, None].expand(8, 2))
    assert count == 2
    assert inner.moved["idioms"] > 0


@triton.jit
def narrow(out, total, given):
    numbers = tl.load(given + tl.arange(0, 256))
    if numbers.dtype == tl.bfloat16:
        tl.store(total, tl.sum(numbers))
        numbers = -numbers * numbers + 1.5
    tl.store(out + tl.arange(0, 256), numbers)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_rounds_saturates_and_keeps_nan(dtype):
    most, every = torch.finfo(dtype).max, torch.arange(256, dtype=torch.uint8).view(dtype)
    given = torch.randn(256) * torch.logspace(-6, 6, 256)
    rounded, widened = torch.empty(256, dtype=dtype), torch.empty(256)
    with corrected():
        narrow[(1,)](rounded, None, given)
        narrow[(1,)](widened, None, every)
    assert rounded.float().equal(given.clamp(-most, most).to(dtype).float())
    torch.testing.assert_close(widened, every.float(), equal_nan=True, rtol=0, atol=0)


def test_bfloat16_arithmetic_is_torchs():
    given, out, total = torch.randn(256).bfloat16(), torch.empty(256), torch.empty(1)
    with corrected():
        narrow[(1,)](out, total, given)
    assert out.equal((-given * given + 1.5).float())
    assert total == given.sum()


def test_triton_is_patched_only_inside_the_block():
    from triton.runtime import autotuner, interpreter

    owners = [tl, tl.core, tl.math, tl.tensor, tl.dtype, interpreter, autotuner.Autotuner]
    owners += [interpreter.GridExecutor, interpreter.InterpreterBuilder, interpreter.ReduceOps]

    def attributes():
        builder = vars(interpreter.interpreter_builder).copy()
        del builder["grid_idx"], builder["grid_dim"]
        return [builder, exp, range, *(dict(vars(owner)) for owner in owners)]

    run_move()
    before = attributes()
    test_the_idioms_of_real_kernels_raise_no_alarm()
    with pytest.raises(KernelFault):
        run_move(target=30)
    assert attributes() == before
    with pytest.raises(ValueError, match="forget to add @triton"):
        tl.arange(0, 4)


@triton.jit
def operators(out, left, right, WHOLE: tl.constexpr):
    row, column = tl.arange(0, 4)[:, None], tl.arange(0, 8)
    a, b, cell = tl.load(left + row), tl.load(right + column), row * 8 + column
    results = [
        *(a + b, 7 - a - b, a * b * 3, (a < b) & (a >= -2), ~(a < 2) | (b <= 1), a == b),
        *(a * a + b, a * (a + 1) + b),  # one form, first with one tensor as both operands
        *(tl.where(a < b, 1, -b), tl.where(a < b, 1.0, -b) / 3, tl.maximum(a, b).to(tl.bfloat16)),
        *(1 / (b * 0.0 + a * 0.0), 1 / (b * -0.0 + a * -0.0), (a < b) + True, (a < b) + 1),
        tl.fma(a.to(tl.float32), b.to(tl.float32), tl.sqrt(column.to(tl.float32))),
        tl.join(a, a * 2).reshape(8) + tl.reshape(tl.load(left + tl.arange(0, 1)), []) + row,
        a // b * 100 + a % b + 9 // b * 10000 + (a >> 1) if WHOLE else 0.1 * a - b,
    ]
    for nth in tl.static_range(18):
        tl.store(out + nth * 32 + cell, results[nth])
    wide = tl.arange(0, 1024)
    tl.store(out + 576 + wide, tl.load(right + wide - 9, mask=(wide > 9) & (wide < 15), other=wide))


@pytest.mark.parametrize("left", [torch.int32, torch.int64, torch.float32])
@pytest.mark.parametrize("right", [torch.int32, torch.int64])
def test_the_short_cuts_give_what_triton_gives(left, right, monkeypatch):
    from multikv_optimized.kernels.gpu import interpreter

    right = left if left.is_floating_point and right == torch.int32 else right
    given = (
        torch.tensor([-7, -2, 1, 9]).to(left),
        torch.tensor([-3, -2, -1, 1, 2, 3, 5, 9]).to(right),
    )
    first, fast, slow = torch.zeros(3, 1600, dtype=torch.float64)
    with Checker().watching():
        operators[(1,)](first, *(each + 10 for each in given), not left.is_floating_point)
        operators[(1,)](fast, *given, not left.is_floating_point)
    with corrected():
        monkeypatch.setattr(interpreter, "shortcuts", lambda _: [])
        monkeypatch.setattr(interpreter, "_language", interpreter._language.__wrapped__)
        operators[(1,)](slow, *given, not left.is_floating_point)
    assert fast.equal(slow)
    assert not fast.equal(first)
    assert fast[:32].tolist() == (given[0][:, None] + given[1]).flatten().tolist()


@triton.jit
def own_number(out, given, reads):
    number = tl.program_id(0)
    tl.store(out + number, tl.load(given + number, mask=reads, other=number), mask=number > 0)


def test_a_first_call_with_zeros_teaches_nothing_about_later_numbers():
    out, given = torch.full((3,), 9, dtype=torch.int16), torch.ones(3, dtype=torch.int16)
    with corrected():
        own_number[(3,)](out, given, False)
        assert out.tolist() == [9, 1, 2]
        own_number[(3,)](out, given, True)
        assert out.tolist() == [9, 1, 1]


@triton.jit
def add_lanes(out, RIGHT: tl.constexpr):
    lane = tl.arange(0, 4)
    tl.store(out + lane, lane + tl.arange(0, RIGHT))


def test_a_form_that_triton_refuses_is_refused_every_time():
    with corrected():
        for _ in range(2):
            add_lanes[(1,)](torch.zeros(4), 4)
            with pytest.raises(ValueError, match="incompatible dimensions"):
                add_lanes[(1,)](torch.zeros(4), 8)
