import os
from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    if not os.environ.get("MULTIKV_TEST_CPP"):
        for item in items:
            if item.path.parent == Path(__file__).parent:
                item.add_marker(pytest.mark.skip(reason="compiling is slow: `nox -s cpp` runs it"))
