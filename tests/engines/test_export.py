"""`multikv export`."""

import json

import pytest
import torch
from engine_runs import in_process
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel

from multikv_contract.formats import read_topology
from multikv_models.checkpoints import CHECKPOINTS
from multikv_models.checkpoints.oracle import load_oracle
from multikv_models.miniatures import MINIATURES


@pytest.mark.parametrize("name", [name for name in MINIATURES if name.endswith("-miniature")])
def test_the_files_alone_give_the_logits(tmp_path, name):
    assert in_process("export", name, tmp_path)[0] == 0
    vectors = load_file(tmp_path / "vectors.safetensors")
    weights = load_file(tmp_path / "model.safetensors")
    manifest = json.loads((tmp_path / "vectors.json").read_text())
    config = AutoConfig.for_model(**json.loads((tmp_path / "config.json").read_text()))
    model = AutoModel.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    head = weights.pop("lm_head.weight")
    model.load_state_dict({key.removeprefix("model."): value for key, value in weights.items()})
    with torch.no_grad():
        hidden = model.eval()(input_ids=vectors["input_ids"][1:2], use_cache=False)[0]
    assert (hidden[0] @ head.T - vectors["logits"][1]).abs().max() <= manifest["tolerance"]
    assert manifest["input_ids"] == vectors["input_ids"].tolist()
    layers = [f"layers.{number}" for number in range(config.num_hidden_layers)]
    assert {*vectors} == {*manifest["shapes"]} == {"input_ids", "logits", *layers}
    assert read_topology(tmp_path / "topology.json") == MINIATURES[name].topology


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_transformers_loads_a_checkpoint_by_its_published_names(tmp_path, name):
    assert in_process("export", name, tmp_path)[0] == 0
    vectors = load_file(tmp_path / "vectors.safetensors")
    weights = load_file(tmp_path / "model.safetensors")
    model, loading = AutoModel.from_pretrained(
        tmp_path, experts_implementation="eager", output_loading_info=True
    )
    assert not loading["missing_keys"]
    head = weights["head.weight" if name.startswith("deepseek") else "lm_head.weight"]
    with torch.no_grad():
        hidden = model(input_ids=vectors["input_ids"], use_cache=False)[0]
    assert (hidden @ head.T - vectors["logits"]).abs().max() <= 2e-5
    assert read_topology(tmp_path / "topology.json") == CHECKPOINTS[name].topology
    for tokens in vectors["input_ids"].tolist():
        margins = load_oracle(CHECKPOINTS[name]).with_margins(tokens)[1]
        assert margins.min() > 1e-5, "rounding could flip a top-k"
        assert margins[:16].isinf().all()
        assert margins[20:].isfinite().all() == name.startswith(("glm-", "qwen-", "deepseek-"))


def test_a_second_export_gives_the_same_bytes(tmp_path):
    def export():
        assert in_process("export", "glm-ring", tmp_path)[0] == 0
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    assert export() == export()


@pytest.mark.parametrize("name", ["glm-miniature", "lfm2-checkpoint"])
def test_another_models_folder_is_left_alone(tmp_path, name):
    (tmp_path / "model.safetensors").write_text("precious")
    status, output = in_process("export", name, tmp_path)
    assert (status, "model.safetensors: exists" in output) == (2, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
