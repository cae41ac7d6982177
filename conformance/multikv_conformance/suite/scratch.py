"""A run leaves nothing in the user's folder, and no change in the environment."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from multikv_conformance.backends.protocol.process import SCRATCH_VARIABLE


@contextmanager
def scratch_folder(**variables: str) -> Iterator[Path]:
    """A folder for pytest. While it lasts the variables are set, and no other PYTEST_* is."""
    with tempfile.TemporaryDirectory(dir=os.environ.get(SCRATCH_VARIABLE)) as folder:
        hidden = {name: os.environ.pop(name) for name in [*os.environ] if name[:7] == "PYTEST_"}
        before = {name: os.environ.get(name) for name in variables} | hidden
        os.environ.update(variables)
        try:
            yield Path(folder)
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
