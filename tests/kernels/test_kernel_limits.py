"""Huge pools, refusals, and what a step may keep or wait for."""

import gc
import random
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from twins import REFERENCE, Twins, agree, kv, latent, moved, state

from multikv_contract import (
    BadInput,
    Copy,
    FlatIndex,
    Group,
    GroupId,
    IncompatiblePages,
    Page,
    Plan,
    Pooling,
    Reading,
    RowPart,
    Step,
    Unsupported,
    WrongIndexType,
)
from multikv_optimized.overlap import check_overlap

DELTA = (2, 4, 4)


def hybrid(backend, **options):
    history = (6, 3), "float32"
    caches = latent(dtype="bfloat16"), state(history, (DELTA, "float32"), history)
    return Twins(backend, *caches, **options)


def inputs_for(tokens):
    vectors = [torch.randn(tokens, 2, 4) / 2 for _ in range(3)]
    gates = [-torch.rand(tokens, 2, 1), torch.rand(tokens, 2)]
    shapes = (24,), (4, 24), (4,), (6,)
    return [*(torch.randn(tokens, *shape) for shape in shapes), torch.randn(6, 4), *vectors, *gates]


def every_operation(store, index, inputs):
    rows, queries, weights, values, filters, *delta = inputs
    paged, recurrent = index.resolve("latent").slot, index.resolve("state").slot
    pooled = store.pool(paged, rows, Pooling(1, again=1))
    store.write(paged, rows)
    selection = store.select(paged, queries, weights, 3)
    attended = store.attend(queries, [Reading(paged), Reading(paged, selection)], 0.2)
    return [
        pooled,
        selection,
        attended,
        store.taps(recurrent, 0, values),
        store.delta(recurrent, 1, *delta),
        store.convolve(recurrent, 2, values, filters, None, True),
    ]


def assert_all_agree(found, expected):
    for one, other in zip(found, expected, strict=True):
        agree(one, other, 2e-5)


def test_a_block_past_two_to_the_31_numbers(backend, tmp_path):
    """The reference runs on blocks 1 and 2 of a small pool, and the store on the last of 9 GiB."""
    twins, size = hybrid(backend), 9 << 30
    plan = REFERENCE.plan(twins.topology, replace(twins.options, memory_bytes=size))
    far = plan.num_blocks - 20
    assert far * plan.block_bytes // 4 > 2**31
    if backend.device == "cpu":  # a sparse file takes only the room that is touched
        memory = torch.from_file(str(tmp_path / "pool"), True, size, dtype=torch.uint8)
        (tmp_path / "pool").unlink()
    else:
        memory = torch.empty(size, dtype=torch.uint8, device=backend.device)
    index = backend.index(twins.topology, plan)
    store = backend.store(twins.topology, plan, index, memory)
    for lengths in {"a": 33}, {"a": 1, "b": 1}:
        if "b" in lengths:
            twins.allocator.fork("a", "b")
            twins.requests.add("b")
        twins.begin(lengths)
        step = twins.step
        tables = [np.where(table, table + far, 0) for table in step.tables]
        slots = [np.where(s, s + far * n, 0) for s, n in zip(step.slots, (8, 1), strict=True)]
        copies = [Copy(c.group, c.source + far, c.target + far) for c in step.copies]
        inputs = inputs_for(twins.tokens)
        store.begin(Step(step.starts, step.ends, tables, slots, copies))
        found = every_operation(store, index, moved(inputs, backend.device))
        assert_all_agree(found, every_operation(twins.reference, twins.index, inputs))
    assert copies


class Allocations(TorchDispatchMode):
    """The bytes of the tensors that torch makes, which tracemalloc does not see."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0

    def __enter__(self):
        gc.freeze()  # or each collection would walk all that earlier tests have loaded
        return super().__enter__()

    def __exit__(self, *error):
        gc.unfreeze()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and not function._schema.returns[0].alias_info:
            gc.collect()  # Triton's interpreter leaves a launch's tensors in cycles
            self.held += result.nbytes
            self.peak = max(self.peak, self.held)
            weakref.finalize(result.untyped_storage(), self._free, result.nbytes)
        return result

    def _free(self, size):
        self.held -= size


def test_no_operation_copies_a_cache(backend):
    """A row has 48 bytes. What a decode holds may grow by a score for each, and by small parts."""

    def peak(length):
        twins = hybrid(backend, memory_bytes=length << 10, max_len=2048, reference=False)
        twins.memory.zero_()
        for _ in twins.steps(({"a": length - 1}, {"a": 1})):
            inputs = moved(inputs_for(1), twins.device)
        with Allocations() as allocations:
            every_operation(twins.store, twins.index, inputs)
        return allocations.peak

    peak(2048)  # the interpreter keeps a tensor of a process's first launches
    assert 0 < peak(2048) < peak(1024) + 1024 * 48 / 4


def test_decoding_parts_takes_room_for_the_blocks_in_view(backend):
    def peak(length, **keep):
        part = RowPart(dim=24, dtype="float8_e4m3fn", scale_group=8)
        cache = latent(parts=(part,), row_bytes=36, **keep)
        twins = Twins(backend, cache, memory_bytes=1 << 22, max_len=2048, reference=False)
        twins.memory.zero_()
        for _ in twins.steps(({"a": length - 1}, {"a": 1})):
            queries = torch.zeros(1, 2, 24, device=twins.device)
        with Allocations() as allocations:
            twins.store.attend(queries, [Reading(twins.slot("latent"))], 1)
        return allocations.peak

    assert max(peak(32), peak(2048, keep="window", span=32)) < 2**16 < 2048 * 96 < peak(2048)


def test_steps_keep_no_tensors(backend):
    twins = hybrid(backend, reference=False)
    twins.memory.zero_()
    twins.begin({"a": 17})
    inputs, held = moved(inputs_for(1), twins.device), []
    with Allocations() as allocations:
        for _ in twins.steps([{"a": 1}] * 5):
            every_operation(twins.store, twins.index, inputs)
            gc.collect()
            held.append(allocations.held)
    assert allocations.peak > held[-1] == held[1]


def test_steps_keep_no_memory(numba_backend, growth_per_round):
    twins = hybrid(numba_backend)
    twins.begin({"a": 9, "b": 2})
    inputs = inputs_for(twins.tokens)

    def run(number):
        twins.store.begin(twins.step)
        every_operation(twins.store, twins.index, inputs)
        twins.store.pool(twins.slot("latent"), inputs[0], Pooling(2, again=number % 100))

    run(0)  # compiles the kernels
    assert growth_per_round(run) < 32


@pytest.mark.parametrize(
    ("cache", "reason"),
    [
        (latent(row_bytes=40), "row_bytes is 40, and a row's numbers take 96"),
        (latent(tokens_per_row=3), "not a whole number of rows"),
    ],
)
def test_rows_that_do_not_fit_are_unsupported(backend, cache, reason):
    twins = Twins(backend, cache, reference=False)
    twins.begin({"a": 3})
    with pytest.raises(Unsupported, match=reason):
        twins.store.write(twins.slot("latent"), twins.new_rows("latent"))


def test_misaligned_rows_need_the_cpu(backend):
    twins = Twins(backend, latent(row_bytes=97), reference=False)
    twins.begin({"a": 3})
    slot, rows = twins.slot("latent"), twins.new_rows("latent")
    if backend.path == "numba":
        twins.store.write(slot, rows)
        twins.begin({"a": 1})
        assert torch.equal(twins.store.pool(slot, rows[:1], Pooling(1, again=3))[:3], rows)
    else:
        with pytest.raises(Unsupported, match="do not start at multiples of 4"):
            twins.store.write(slot, rows)


def test_wrong_arguments_never_reach_a_kernel(backend):
    twins = Twins(backend, kv(), latent(keep="ring"), state(((6, 3), "float32")))
    store, paged, recurrent = twins.store, twins.slot("kv"), twins.slot("state")
    with pytest.raises(BadInput, match="step: none has begun"):
        store.write(paged, torch.zeros(3, 68))
    twins.begin({"a": 3})
    for wrong in FlatIndex(0), recurrent:
        with pytest.raises(WrongIndexType):
            store.write(wrong, torch.zeros(3, 68))
    with pytest.raises(WrongIndexType):
        store.taps(paged, 0, torch.zeros(3, 6))
    with pytest.raises(Unsupported, match="only pool reads a ring"):
        store.attend(torch.zeros(3, 1, 24), [Reading(twins.slot("latent"))], 1)
    with pytest.raises(BadInput, match=r"rows: must be \[3, 68\], not \[2, 68\]"):
        store.write(paged, torch.zeros(2, 68))
    with pytest.raises(BadInput, match="a multiple of 2"):
        store.attend(torch.zeros(3, 3, 17), [Reading(paged)], 1)
    tables, slots = twins.step.tables, twins.step.slots
    store.begin(replace(twins.step, tables=[t + 10**6 for t in tables], slots=[-s for s in slots]))
    with pytest.raises(BadInput, match=r"slots\[0\]: holds -"):
        store.write(paged, torch.zeros(3, 68))
    with pytest.raises(BadInput, match=r"tables\[0\]: holds 1000001"):
        store.attend(torch.zeros(3, 2, 17), [Reading(paged)], 1)
    with pytest.raises(BadInput, match=r"copies\[0\]"):
        store.begin(replace(twins.step, copies=[Copy(GroupId(0), 1, 10**6)]))
    with pytest.raises(BadInput, match="memory: has 1000 bytes"):
        backend.store(twins.topology, twins.plan, twins.index, twins.memory[:1000])


def test_a_store_refuses_overlapping_pages(backend):
    twins = Twins(backend, kv(), latent())
    pages = twins.plan.pages | {"latent": replace(twins.plan.pages["latent"], stride=800)}
    with pytest.raises(IncompatiblePages, match="block 1 of latent overlaps block 0 of kv"):
        backend.store(twins.topology, replace(twins.plan, pages=pages), twins.index, twins.memory)


def test_overlap_is_found_exactly_when_two_pages_share_a_byte():
    draw, verdicts = random.Random(0).randint, set()
    for _ in range(3000):
        count, one_pool, stride = draw(1, 4), draw(0, 3) > 0, draw(2, 9)
        homes = {name: draw(0, 1) for name in "abc"}
        pages = {
            name: Page(offset=draw(0, 14), stride=stride + (draw(0, 4) == 0), bytes=draw(1, 3))
            for name in homes
        }
        owners = {}
        for name, page in pages.items():
            for block in range(count):
                for byte in range(page.bytes):
                    place = page.offset + block * page.stride + byte
                    owners.setdefault(place, []).append((homes[name], block))
        allowed = all(
            len(found) == 1 or (one_pool and sorted(found) == [(0, found[0][1]), (1, found[0][1])])
            for found in owners.values()
        )
        groups = tuple(
            Group(
                caches=tuple(name for name in homes if homes[name] == group),
                keep="all",
                block_tokens=1,
                blocks_per_request=1,
                num_blocks=None if one_pool else count,
            )
            for group in (0, 1)
        )
        plan = Plan(
            groups=groups, num_blocks=count if one_pool else None, capacity_tokens=1, pages=pages
        )
        verdicts.add(allowed)
        if allowed:
            check_overlap(plan)
        else:
            with pytest.raises(IncompatiblePages):
                check_overlap(plan)
    assert verdicts == {True, False}
