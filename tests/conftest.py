import json
import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's threads only slow tensors this small


def pytest_configure():
    """Before any test module is collected, for transformers imports triton."""
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def multikv(tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder. It must never end in a traceback."""
    from click.testing import CliRunner

    from multikv_cli.main import main

    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, map(str, arguments), catch_exceptions=False)


@pytest.fixture
def save(tmp_path):
    def save(name, value):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(value))
        return path

    return save


@pytest.fixture
def small():
    """A topology as JSON: pages of 256, 512 and 64 bytes, the last a state."""
    return {
        "multikv": 1,
        "name": "small",
        "caches": [
            {
                "name": "a",
                "layer": 0,
                "kind": "latent",
                "dim": 32,
                "dtype": "bfloat16",
                "block_tokens": 4,
            },
            {
                "name": "b",
                "layer": 1,
                "kind": "kv",
                "heads": 2,
                "key_dim": 16,
                "dtype": "bfloat16",
                "block_tokens": 4,
            },
            {
                "name": "s",
                "layer": 2,
                "kind": "state",
                "block_tokens": 4,
                "tensors": [{"shape": [4, 4], "dtype": "float32"}],
            },
        ],
        "groups": [["a", "b"], ["s"]],
    }
