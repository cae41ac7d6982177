"""`python -m gpu.standin`: what the suite launches is what gets compiled."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")
pytest.importorskip("numba")

from gpu.standin.__main__ import sample_of

from multikv_optimized.kernels.compile import Form

OVERSIZED = """
from gpu.standin.__main__ import main
from multikv_optimized.kernels.gpu import slots
slots._TOKENS = 2**21  # more than a Triton tensor holds, which only its compiler minds here
main(["--case", "one-token/allocate/ragged-*"])
"""


def test_a_launch_that_does_not_compile_is_named_by_its_check(tmp_path):
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(tmp_path)}
    variables["TRITON_INTERPRET"] = "0"
    command = [sys.executable, "-c", OVERSIZED]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stdout.count("): passed\n") == 2
    assert "ragged-published-block · map_slots · sm_90: does not compile" in done.stdout


def test_a_sample_has_each_value_of_each_argument_of_each_kernel():
    def form(kernel, **traits):
        return Form(
            frozenset(traits.items()), "", SimpleNamespace(kernel=SimpleNamespace(name=kernel))
        )

    forms = [form("a", x=x, y=y) for x in (1, 2) for y in (1, 2)] + [form("b", x=1, y=1)]
    assert sample_of(forms) == [forms[0], forms[3], forms[4]]
