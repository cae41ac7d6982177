"""The suite copes with what a device does: TF32, little memory, and errors that last."""

import pytest
import torch

from multikv_conformance.suite.settings import Settings
from multikv_conformance.suite.worker import Worker
from multikv_reference import ReferenceBackend
from multikv_reference.store import RowStore

pytest.importorskip("triton")
ILLEGAL = "CUDA error: an illegal memory access was encountered"
FORKS = "awkward/store/fork-*"


class Writes:
    """The reference serves the other operations, on the device."""

    def __init__(self, *given):
        self._store = RowStore(*given)
        self.begin = self._store.begin

    def write(self, *given):
        self._store.write(*given)


class OnDevice:
    device, store = "cuda", Writes


def test_tf32_is_the_backends_own_and_not_the_judges(gpu, results, monkeypatch, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    allowed, write = set(), Writes.write
    monkeypatch.setattr(
        Writes, "write", lambda *a: (allowed.add(torch.backends.cuda.matmul.allow_tf32), write(*a))
    )
    [result] = results(OnDevice(), "gemma-miniature/forward/short-*")
    assert (result.status, allowed) == ("passed", {True})
    one = torch.ones(1, device="cuda")
    assert (one + 2**-12) @ one == 1


@pytest.mark.parametrize(("free", "taken"), [(6, 5.5), (48, 11), (5, 0)])
def test_far_apart_takes_what_the_device_can_spare(gpu, results, free, taken):
    gpu.memory.capacity = free * 2**30
    [result] = results(OnDevice(), "far-apart/store")
    assert round(gpu.memory.peak / 2**30, 1) == taken
    assert result.reason == ("" if taken else "the pool takes 5.5 GiB, and cuda has less free")
    assert result.finding is None


@pytest.mark.parametrize("backend", [OnDevice, ReferenceBackend])
def test_each_caches_offsets_pass_32_bits(gpu, results, monkeypatch, backend):
    """A block is 2**28 elements on: 16-bit ones in half the memory, or 32-bit ones on the CPU."""
    farthest = {}

    def begin(store, step):
        for group, table in enumerate(step.tables):
            farthest[group] = max(farthest.get(group, 0), int(table.max()))
        plain(store, step)

    plain = RowStore.begin
    monkeypatch.setattr(RowStore, "begin", begin)
    results(backend(), "far-apart/store")
    assert [block * 2**28 >= 2**31 for block in farthest.values()] == [True] * 3


@pytest.fixture
def breaking(gpu, monkeypatch):
    """Makes the store of a given number break the device. It may raise, then or before."""
    stores = []

    def breaking(number, error):
        def synchronize(device):
            if len(stores) >= number:
                raise RuntimeError(ILLEGAL)

        def write(self, *given):
            stores.extend({self} - {*stores})
            if error:
                raise error
            plain(self, *given)

        plain = Writes.write
        monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
        monkeypatch.setattr(Writes, "write", write)
        return stores

    return breaking


@pytest.mark.parametrize(
    ("number", "error", "words"),
    [
        (1, RuntimeError(ILLEGAL), ILLEGAL),
        (1, RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED"), "CUBLAS"),
        (1, None, ILLEGAL),
        (2, ValueError("harmless"), "harmless"),
    ],
    ids=["raised", "in other words", "unseen", "while shrinking"],
)
def test_an_illegal_access_fails_one_check_unshrunk(breaking, results, number, error, words):
    stores = breaking(number, error)
    first, later = results(OnDevice(), FORKS, "promoted/store/chunked-*")
    assert words in first.finding.difference
    assert len(stores) == number
    assert later.status == "skipped"
    assert later.reason == f"the device is unusable since {first.case} failed"


def test_it_cannot_be_listed_as_known(breaking):
    breaking(1, RuntimeError(ILLEGAL))
    backend = "--backend", f"{__name__}:OnDevice"
    worker = Worker(Settings((backend,), cases=(FORKS,), known={"*": "listed"}))
    assert [worker.run(check).status for check in worker.checks()] == ["failed"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_device_that_is_not_there_is_no_fault_of_the_backends(results):
    found = results(OnDevice(), FORKS, "far-apart/store", "awkward/store/[ow][vr]*")
    assert [result.status for result in found] == ["skipped"] * 4
