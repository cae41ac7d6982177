"""Running the compiler and its products."""

import os
import subprocess
import sys
from pathlib import Path

import multikv_conformance

ROOT = Path(__file__).parents[2]
INCLUDE = Path(multikv_conformance.__file__).with_name("kit") / "include"
WARNINGS = (
    *("-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wsign-conversion", "-Wshadow"),
    *("-Wold-style-cast", "-Werror"),
)


def run(*command, status=0, **options):
    """Its output, on both streams."""
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    output = done.stdout.decode()
    assert done.returncode == status, output
    return output


def multikv(*arguments, **options):
    return run(sys.executable, "-m", "multikv_cli", *arguments, **options)


def compile_cpp(*arguments, **options):
    compiler = os.environ.get("CXX", "c++")
    return run(compiler, "-std=c++17", "-O0", *WARNINGS, f"-I{INCLUDE}", *arguments, **options)
