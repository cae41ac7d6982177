"""What a user types for a model. The hub is a stand-in for huggingface_hub's one function."""

import json
import subprocess
import sys

import huggingface_hub
import pytest
from huggingface_hub import errors

from multikv_contract import BadInput
from multikv_models.declare import declare
from multikv_models.source import read_source

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
FP8_KV = {
    "producer": {"name": "modelopt"},
    "quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"},
}


def folder(path, config=LLAMA, quantization=FP8_KV):
    path.mkdir(parents=True)
    for name, fields in (("config.json", config), ("hf_quant_config.json", quantization)):
        if fields is not None:
            (path / name).write_text(json.dumps(fields))
    return path


def kv_dtype(typed):
    source = read_source(typed)
    return declare(source.fields, source.name).topology.caches[0].dtype


def hub_error(kind):
    """Without the HTTP response that its constructor wants."""
    return kind.__new__(kind)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folders under tmp_path/hub, and lists what was asked for."""
    asked = []

    def download(hub_id, name):
        asked.append((hub_id, name))
        file = tmp_path / "hub" / hub_id / name
        if not file.parent.exists():
            raise hub_error(errors.RepositoryNotFoundError)
        if not file.exists():
            raise hub_error(errors.RemoteEntryNotFoundError)
        return str(file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return asked


@pytest.mark.parametrize("inside", ["", "config.json"])
def test_fp8_stated_only_beside_the_config_counts(tmp_path, inside):
    typed = folder(tmp_path / "tiny") / inside
    assert (read_source(typed).name, kv_dtype(typed)) == ("tiny", "float8_e4m3fn")


def test_a_config_of_another_name_is_not_that_folders_model(tmp_path):
    other = folder(tmp_path / "tiny") / "other.json"
    other.write_text(json.dumps(LLAMA))
    assert (read_source(other).name, kv_dtype(other)) == ("other", "bfloat16")


@pytest.mark.parametrize(
    ("stated", "dtype"), [({"quant_method": "fp8"}, "bfloat16"), (None, "float8_e4m3fn")]
)
def test_the_configs_own_quantization_wins(tmp_path, stated, dtype):
    assert kv_dtype(folder(tmp_path / "tiny", LLAMA | {"quantization_config": stated})) == dtype


def test_a_null_algorithm_leaves_the_models_dtype(tmp_path):
    weights_only = FP8_KV | {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}
    assert kv_dtype(folder(tmp_path / "tiny", quantization=weights_only)) == "bfloat16"


@pytest.mark.parametrize(
    ("quantization", "said"),
    [([], "must be a JSON object$"), ({"quantization": 3}, "quantization: must be an object")],
)
def test_an_error_names_the_file_that_has_it(tmp_path, quantization, said):
    def plan():
        source = read_source(folder(tmp_path / "tiny", quantization=quantization))
        try:
            declare(source.fields, source.name)
        except BadInput as error:
            raise source.blame(error) from None

    with pytest.raises(BadInput, match=f"hf_quant_config.json: {said}"):
        plan()


def test_a_hub_id_fetches_its_two_config_files(hub, tmp_path):
    folder(tmp_path / "hub/owner/tiny-0.6B")
    assert kv_dtype("owner/tiny-0.6B") == "float8_e4m3fn"
    assert [name for _, name in hub] == ["config.json", "hf_quant_config.json"]
    assert "read as a hub id" in read_source("owner/tiny-0.6B").assumptions[0]


def test_a_cached_config_says_what_could_not_be_asked(tmp_path, monkeypatch):
    def download(hub_id, name):
        if name != "config.json":
            raise errors.LocalEntryNotFoundError("offline")
        return folder(tmp_path / "tiny") / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert read_source("owner/tiny").assumptions[1].startswith("no hf_quant_config.json: none is")


def test_a_folder_wins_over_a_hub_id(hub, tmp_path):
    folder(tmp_path / "hub/owner/tiny")
    folder(tmp_path / "owner/tiny", quantization=None)
    assert (kv_dtype("owner/tiny"), hub) == ("bfloat16", [])


@pytest.mark.parametrize("typed", ["tiny", "./owner/tiny", "owner/tiny.json", "a/b/c", "a/b/"])
def test_what_can_only_be_a_path_never_reaches_the_hub(hub, typed):
    with pytest.raises(BadInput, match="cannot be read: No such file"):
        read_source(typed)
    assert not hub


def test_a_mistyped_path_is_refused_as_both(hub, tmp_path):
    with pytest.raises(BadInput, match=r"^models/tyni: is no file or folder, and as a hub id the"):
        read_source("models/tyni")
    folder(tmp_path / "hub/owner/gguf", config=None)
    with pytest.raises(BadInput, match=r"as a hub id it has no config\.json"):
        read_source("owner/gguf")


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (hub_error(errors.GatedRepoError), "it is gated"),
        (errors.LocalEntryNotFoundError("offline"), "cannot be reached"),
        (OSError("disk\nfull"), "cannot be fetched: disk full"),
    ],
    ids=["gated", "offline", "other"],
)
def test_a_hubs_refusal_is_one_line(monkeypatch, error, said):
    def download(hub_id, name):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(BadInput, match=f"is no file or folder, and as a hub id .*{said}"):
        read_source("owner/tiny")


def test_a_folder_imports_neither_the_hub_nor_torch(tmp_path):
    code = (
        "import sys; from multikv_models.source import read_source; read_source(sys.argv[1]);"
        "assert not {'huggingface_hub', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, folder(tmp_path / "tiny")], check=True)
