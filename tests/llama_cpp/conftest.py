from functools import cache

import pytest

from multikv_conformance.backends.llama_cpp.build import build, find_source
from multikv_conformance.backends.llama_cpp.convert import convert
from multikv_conformance.backends.llama_cpp.library import Model
from multikv_contract import BadInput


@pytest.fixture(scope="session")
def llama_source():
    try:
        return find_source()
    except BadInput as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def llama_shim(llama_source):
    return build(llama_source)


@pytest.fixture(scope="session")
def llama_model(llama_source, llama_shim):
    """Loads a checkpoint by its name."""
    return cache(lambda name: Model(llama_shim, convert(llama_source, name)))
