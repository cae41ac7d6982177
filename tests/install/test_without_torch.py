"""The command in the light install.

Here the heavy packages are hidden. `nox -s light` sets LIGHT_MULTIKV to a real install's command.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from multikv_conformance.machine import PACKAGES

ROOT = Path(__file__).parents[2]
GROUPS = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
NAMES = {group: {Requirement(line).name for line in lines} for group, lines in GROUPS.items()}
HEAVY = [module for module, name in PACKAGES.items() if name in NAMES["heavy"]]
INSTALLED = os.environ.get("LIGHT_MULTIKV")
COMMAND = [INSTALLED] if INSTALLED else [sys.executable, "-m", "multikv_cli"]
SERVER = shlex.join([*COMMAND, "serve", "--backend", "reference"])
NO_TORCH = "torch is not installed; multikv's full install brings it"
FEW = "--case 'gemma-miniature/[pis]*' --case 'gemma-miniature/*/short-*'"
ALL = "" if INSTALLED else FEW


def if_installed(*cases):
    """Those that are too slow for every run, and add little where packages are only hidden."""
    return cases if INSTALLED else ()


@pytest.fixture
def light(tmp_path):
    """Runs a command line, and returns its status and all that it printed."""
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    shutil.copy(ROOT / "tests/release/format-1/golden/forward.json", tmp_path)
    config = {"model_type": "llama", "num_hidden_layers": 2, "max_position_embeddings": 64}
    config |= {"hidden_size": 64, "num_attention_heads": 4, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "stale.h").write_text("// multikv: qwen-deep num_groups == 2\n")

    def run(line, hidden=HEAVY, stdin=""):
        paths = [] if INSTALLED else [tmp_path / "site", *ROOT.glob("*/multikv_*/..")]
        if not INSTALLED:
            paths[0].mkdir(exist_ok=True)
            hiding = f"import sys; sys.modules |= dict.fromkeys({hidden})"
            (paths[0] / "sitecustomize.py").write_text(hiding)
        done = subprocess.run(
            [*COMMAND, *shlex.split(line)],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
            input=stdin,
            capture_output=True,
            text=True,
        )
        printed = done.stdout + done.stderr
        assert "most recent call last" not in printed, printed
        return done.returncode, printed

    return run


def test_every_requirement_is_one_that_a_message_can_name():
    assert set(PACKAGES.values()) == NAMES["light"] | NAMES["heavy"]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("--help", 0, "Run the conformance suite"),
        ("plan config.json --html plan.html", 0, "one request's memory"),
        ("diff hybrid.json --backend reference --backend optimized", 0, "same"),
        ("claims stale.h", 1, "stale.h:1"),
        ("audit trace.jsonl", 1, "read block 1, which holds token 0 of a"),
        *if_installed(
            ("topology config.json", 0, '"caches"'),
            ("schema topology", 0, '"title"'),
            ("kit", 0, "multikv_conformance"),
            ("vectors vectors.jsonl", 0, "vectors.jsonl"),
        ),
        (f"check --level plan --level index --level allocate {FEW}", 0, "\npassed: "),
    ],
)
def test_what_needs_no_tensors_works(light, line, status, words):
    got, printed = light(line)
    assert got == status, printed
    assert words in printed


@pytest.mark.parametrize(
    ("line", "status", "gap"),
    [
        ("check --case awkward/plan", 0, "the level store cannot run; not installed: torch"),
        ("golden check forward.json", 0, "the level forward cannot run; not installed: torch"),
        (f"check --backend reference --level store --level forward {ALL}", 1, NO_TORCH),
        *if_installed(
            ("check --level forward", 1, "the level forward cannot run; not installed: torch"),
            ("golden check forward.json --backend reference", 1, NO_TORCH),
            (f"check --exec {shlex.quote(SERVER)} {FEW}", 1, NO_TORCH),
            ("check --backend optimized:numba --level store", 1, NO_TORCH),
            ("check --backend optimized:interpreter", 1, NO_TORCH),
            ("check --backend python.packer:WidthPacker", 0, NO_TORCH),
        ),
    ],
)
def test_a_level_that_cannot_run_is_a_gap(light, line, status, gap):
    got, printed = light(line)
    assert got == status, printed
    assert any(each.startswith("  gap: ") and gap in each for each in printed.splitlines())
    verdict = printed.splitlines()[-1]
    assert verdict.startswith("inconclusive: " if status else "passed, with gaps: ")
    assert ", 0 failed" in verdict
    assert "--level" not in line or verdict.startswith("inconclusive: 0 passed")


@pytest.mark.parametrize(
    "line",
    [
        "export glm-miniature",
        "faults",
        "check --model config.json",
        "check --backend python.kernel:Mine",
    ],
)
def test_a_command_that_needs_torch_says_so(light, line):
    assert light(line) == (2, f"multikv: {NO_TORCH}\n")


def test_a_hub_id_names_the_package_that_would_fetch_it(light):
    status, printed = light("plan owner/model")
    assert status == 2
    assert printed.startswith("multikv: owner/model: is no file or folder, and as a hub id ")
    assert "huggingface-hub" in printed


def test_a_golden_file_is_not_recorded_with_levels_left_out(light, tmp_path):
    path = tmp_path / "forward.json"
    inputs = json.loads(path.read_text())
    del inputs["expect"]
    path.write_text(json.dumps(inputs))
    assert light("golden update forward.json") == (2, f"multikv: forward.json: {NO_TORCH}\n")
    assert json.loads(path.read_text()) == inputs


def test_a_server_answers_that_it_has_no_store(light):
    _, printed = light("serve --backend reference", stdin='{"id": 1, "op": "store"}\n')
    assert json.loads(printed)["error"] == {"code": "unsupported", "message": NO_TORCH}


@pytest.mark.skipif(bool(INSTALLED), reason="the real light install has these packages")
@pytest.mark.parametrize(
    ("line", "module"),
    [("--help", "pytest"), ("check --backend reference --case awkward/plan", "xdist")],
)
def test_a_package_that_no_deps_left_out_is_named(light, line, module):
    status, printed = light(line, hidden=[*HEAVY, module])
    assert status == 2
    assert printed.startswith(f"multikv: {PACKAGES[module]} is not installed")


@pytest.mark.skipif(bool(INSTALLED), reason="the real light install has these packages")
@pytest.mark.parametrize(
    ("module", "package"),
    [("pydantic_core", "pydantic"), ("annotated_types", "pydantic"), ("execnet", "pytest-xdist")],
)
def test_so_is_a_package_that_lacks_one_of_its_own(light, module, package):
    status, printed = light("check --backend reference --case awkward/plan", [*HEAVY, module])
    assert status == 2
    assert printed.startswith(f"multikv: {package} cannot be imported: import of {module} ")
