"""Ways to run multikv, and engines, from a test."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from multikv_cli.main import main
from multikv_conformance.golden.shipped import FOLDER as GOLDEN

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
MULTIKV = [sys.executable, "-m", "multikv_cli"]
GLM = GOLDEN / "glm-miniature.json"


def script(name, *arguments):
    """The command of an engine in this folder."""
    return shlex.join([sys.executable, "-S", str(HERE / name), *map(str, arguments)])


def plain_engine(*edits, **hello):
    return script("plain_engine.py", json.dumps(hello), *edits)


def in_process(*arguments):
    """The exit status and output of a command. An exception that escapes it fails the test."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def in_own_process(folder, *arguments):
    """The same for `check`, which starts a pytest of its own."""
    command = [*MULTIKV, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout + done.stderr
