"""The programs in reproducers/llama_cpp show their faults on the release, beside a control."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from multikv_conformance.backends.llama_cpp.convert import convert

FOLDER = Path(__file__).parents[2] / "reproducers" / "llama_cpp"
HYBRIDS = ["glm", "qwen", "qwen3.5", "lfm2"]
# Each program's checkpoints, and one that is not of its kind.
MODELS = {
    "window_purged_by_dry_run": (["window128"], "lfm2"),
    "fork_after_rollback": ([*HYBRIDS, "deepseek"], "window"),
    "rollback_after_cells_moved": (HYBRIDS, "window"),
    "rollback_refused": (HYBRIDS, "window"),
    "copy_source_cleared": (["deepseek"], None),
    "queued_copy": ([*HYBRIDS, "deepseek", "window"], None),
}


@pytest.mark.parametrize("program", sorted(FOLDER.glob("*.cpp")), ids=lambda path: path.stem)
def test_the_fault_shows_and_the_control_is_exact(llama_source, llama_shim, tmp_path, program):
    (libraries,) = {path.parent for path in llama_shim.parent.rglob("libllama.*")}
    headers = [f"-I{llama_source / folder}" for folder in ("include", "ggml/include")]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml"]
    compiler = os.environ.get("CXX", "c++").split()
    command = [*compiler, "-std=c++17", "-w", program, *headers, *linking, "-o", tmp_path / "repro"]
    subprocess.run(command, check=True)

    def run(name):
        gguf = convert(llama_source, f"{name}-checkpoint")
        return subprocess.run([tmp_path / "repro", gguf], capture_output=True, text=True)

    models, other = MODELS[program.stem]
    for name in models:
        done = run(name)
        errors = re.findall(r"error (\S+), control (\S+)", done.stdout)
        assert done.returncode == 1, done.stderr
        assert errors or done.stdout == "rollback refused, control done\n"
        assert all(float(fault) > 0.01 and float(control) < 1e-4 for fault, control in errors)
    if other:
        assert run(other).returncode == 2
