import pytest

from multikv_conformance.backends.candidate import Candidate, Completed
from multikv_conformance.backends.sglang import SglangBackend, Strict
from multikv_conformance.backends.sglang.probe import load_sglang
from multikv_contract import BadInput


@pytest.fixture(scope="session")
def real_sglang():
    try:
        version, _ = load_sglang()
    except BadInput as error:
        pytest.skip(error.cause)
    if version != "1.0.1":
        pytest.skip(f"these tests expect the behaviour of SGLang 1.0.1, not {version}")


@pytest.fixture
def candidate(real_sglang):
    return Candidate(Completed(SglangBackend(), "sglang"), ("--backend", "sglang"))


@pytest.fixture
def strict(real_sglang):
    return Candidate(Completed(Strict(), "sglang"), ("--backend", "sglang"))
