"""What multikv requires, against what the engines pin and what an older transformers has."""

import tomllib
import zipfile
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path

import build_backend
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from multikv_contract import Unsupported

ROOT = Path(__file__).parents[2]
GROUPS = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
OURS = {each.name: each for lines in GROUPS.values() for each in map(Requirement, lines)}
# All that the engines' wheels say of a package that multikv requires too.
PINS = {
    "vllm": [
        *("transformers>=5.16.1,<5.26.0", "numba==0.65.0", "torch==2.14.0", "numpy"),
        *("huggingface_hub>=2.0.0", "safetensors>=0.6.2", "pydantic>=2.12.0"),
        *("typing_extensions>=4.10", "filelock>=4.2.4"),
    ],
    "sglang": ["transformers==5.19.0", "numba==0.65.1", "torch==2.15.0", "numpy", "pydantic"],
}


@pytest.mark.parametrize("pin", [*PINS["vllm"], *PINS["sglang"]])
def test_what_an_engine_pins_is_admitted(pin):
    theirs = Requirement(pin)
    ours = OURS[canonicalize_name(theirs.name)].specifier
    if any(bound.operator in ("==", "<") for bound in theirs.specifier):
        assert all(bound.version in ours for bound in theirs.specifier)
    else:
        assert [bound.operator for bound in ours] == [">="]


@pytest.mark.parametrize("engine", PINS)
def test_the_pins_are_those_of_the_installed_engine(engine):
    try:
        required = [Requirement(line) for line in requires(engine) if "extra ==" not in line]
    except PackageNotFoundError:
        pytest.skip(f"{engine} is not installed")
    shared = {each for each in required if canonicalize_name(each.name) in OURS}
    assert shared == set(map(Requirement, PINS[engine]))


@pytest.mark.parametrize(
    ("settings", "groups"), [(None, ["light", "heavy"]), ({"install": "light"}, ["light"])]
)
def test_the_build_option_chooses_the_requirements(settings, groups, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    wheel = zipfile.Path(tmp_path / build_backend.build_wheel(str(tmp_path), settings))
    (metadata,) = (each / "METADATA" for each in wheel.iterdir() if "dist-info" in each.name)
    fields = (line.partition(": ") for line in metadata.read_text().splitlines())
    required = {Requirement(v) for k, _, v in fields if k == "Requires-Dist" and "extra" not in v}
    assert required == {Requirement(line) for group in groups for line in GROUPS[group]}


def test_a_misspelt_install_does_not_bring_torch(tmp_path):
    with pytest.raises(SystemExit, match="'lite' is not full or light"):
        build_backend.build_wheel(str(tmp_path), {"install": "lite"})


def test_a_family_that_transformers_lacks_is_a_gap_that_names_the_version(multikv, monkeypatch):
    from multikv_conformance.judges import forward
    from multikv_conformance.runner import replay
    from multikv_models.forward import config, model

    monkeypatch.setattr(config, "CONFIG_MAPPING", {})
    monkeypatch.setattr(forward, "load_model", model.load_model.__wrapped__)
    monkeypatch.setattr(replay, "_reference_logits", replay._reference_logits.__wrapped__)
    done = multikv("check", "--backend", "reference", "--case", "glm-miniature/*/short-*", "-n0")
    assert done.exit_code == 0
    assert "skipped: glm5_next_text needs transformers 5.16.1 or later, not " in done.output
    assert "\npassed, with gaps: " in done.output


def test_another_missing_module_is_the_backends_fault(multikv, tmp_path):
    (tmp_path / "needy.py").write_text("class Packer:\n  def plan(*_): import torch.absent\n")
    done = multikv("check", "--backend", "needy:Packer", "--case", "awkward/plan", "-n0")
    assert done.exit_code == 1
    assert "ModuleNotFoundError: No module named 'torch.absent'" in done.output


def test_what_an_older_transformers_cannot_do_names_the_version(multikv, save, monkeypatch):
    from multikv_models.checkpoints import CHECKPOINTS
    from multikv_models.checkpoints.oracle import load_oracle
    from multikv_models.forward import config

    monkeypatch.setattr(config, "__version__", "5.19.0")
    with pytest.raises(Unsupported, match=r"needs transformers 5\.27 or later, not 5\.19\.0"):
        load_oracle(CHECKPOINTS["qwen-checkpoint"]).with_margins([5, 6, 7])
    done = multikv("check", "--model", save("config.json", {"model_type": "newer"}))
    assert done.exit_code == 2
    assert done.output.endswith("this is transformers 5.19.0, and it may need 5.27\n")
