import pytest
import torch

from multikv_optimized import OptimizedBackend, available_paths


def _backend(path):
    if reason := available_paths()[path]:
        assert "TRITON_INTERPRET" not in reason  # the tests' own mistake, not the machine's lack
        pytest.skip(reason)
    torch.manual_seed(0)
    return OptimizedBackend(path)


@pytest.fixture(params=["numba", "interpreter", "cuda"])
def backend(request):
    return _backend(request.param)


@pytest.fixture(params=["interpreter", "cuda"])
def triton_backend(request):
    return _backend(request.param)


@pytest.fixture
def interpreter():
    return _backend("interpreter")


@pytest.fixture
def numba_backend():
    return _backend("numba")
