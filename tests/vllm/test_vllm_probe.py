"""Probing, on a mock package in a process of its own."""

import os
import subprocess
import sys

import pytest

from multikv_conformance.backends.vllm import probe
from multikv_conformance.backends.vllm.settings import MissingSetting, StandIn
from multikv_contract import BadInput

LOAD = """
from multikv_conformance.backends.vllm.probe import load_vllm
from multikv_contract import BadInput
try:
    print(load_vllm().version)
except BadInput as error:
    print(error.cause)
"""


def mock_modules():
    """Each module's source, with all that the adapter needs in the last place that it looks."""
    modules = {"__init__": "__version__ = '9.9.dev1'\n"}
    for paths, needs in (*probe._NEEDED.items(), *probe._PLANNING.items()):
        lines = []
        for name, *parts in map(str.split, needs):
            keywords = "".join(f", {part}None" for part in parts if part.endswith("="))
            lines += [f"class {name}:", f"    def __init__(self{keywords}): pass"]
            lines += [f"    {part[1:]} = None" for part in parts if part.startswith(".")]
        modules[paths[-1]] = "\n".join([modules.get(paths[-1], ""), *lines])
    return modules


def load(folder, modules):
    for name, source in modules.items():
        path = folder / "vllm" / f"{name.replace('.', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    done = subprocess.run([sys.executable, "-c", LOAD], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_any_version_with_the_names_is_taken(tmp_path):
    assert load(tmp_path, mock_modules()) == "9.9.dev1"


def test_everything_missing_is_named(tmp_path):
    modules = mock_modules()
    del modules["sampling_params"]
    source = modules["v1.core.sched.scheduler"].replace("add_request", "enqueue")
    modules["v1.core.sched.scheduler"] = source.replace("hash_block_size", "hash_size")
    assert load(tmp_path, modules) == (
        f"vLLM 9.9.dev1 in {tmp_path / 'vllm'} lacks Scheduler(hash_block_size=), "
        "Scheduler.add_request, vllm.sampling_params.SamplingParams"
    )


def test_an_import_of_vllm_that_is_not_installed_is_named(tmp_path):
    modules = mock_modules() | {"v1.request": "import absent_package"}
    cause = "vllm.v1.request imports absent_package, which is not installed"
    assert load(tmp_path, modules) == cause


def test_no_vllm_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(probe, "find_spec", lambda name: None)
    with pytest.raises(BadInput, match=r"vLLM is not installed\. `\./nox -s vllm`"):
        probe.load_vllm()


def test_a_setting_without_a_default_is_named():
    with pytest.raises(MissingSetting, match=r"CacheConfig\.novelty"):
        StandIn(kind="CacheConfig").novelty  # noqa: B018
    assert not hasattr(StandIn(kind="CacheConfig"), "novelty")
