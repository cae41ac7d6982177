import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def run(tmp_path):
    """Runs a command line in a process of its own, since the suite is itself a pytest run."""
    folders = [str(Path(__file__).parent), *filter(None, sys.path)]

    def run(line):
        words = [sys.executable, "-m", "multikv_cli", *shlex.split(line)[1:]]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
        done = subprocess.run(
            words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
        )
        assert "Traceback" not in done.stderr
        return done

    return run
