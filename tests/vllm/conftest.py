import pytest

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.backends.vllm import VllmBackend
from multikv_conformance.backends.vllm.probe import load_vllm
from multikv_contract import BadInput


@pytest.fixture(scope="session")
def real_vllm():
    """The names that the adapter uses, from vLLM 0.35.0."""
    try:
        found = load_vllm()
    except BadInput as error:
        pytest.skip(error.cause)
    if found.version != "0.35.0":
        pytest.skip(f"these tests expect the behaviour of vLLM 0.35.0, not {found.version}")
    return found


@pytest.fixture
def vllm_candidate(real_vllm):
    return Candidate(Completed(VllmBackend(), "vllm"), ("--backend", "vllm"))
