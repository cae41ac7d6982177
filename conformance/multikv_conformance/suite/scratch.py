"""A run leaves nothing in the user's folder, and no change in the environment."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def scratch_folder(**variables: str) -> Iterator[str]:
    """A folder for pytest. The variables are set while it lasts."""
    with tempfile.TemporaryDirectory() as folder:
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        try:
            yield folder
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
