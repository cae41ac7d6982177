"""`multikv check --model`, and the families that it takes with no code of ours."""

import shlex
import subprocess
import sys

import pytest
import torch
from own_configs import FAMILIES, config_of, miniature_of

from multikv_conformance.backends.loading import load_candidate
from multikv_conformance.judges.forward import TOLERANCE
from multikv_conformance.runner.named import Named
from multikv_conformance.runner.own_model import judge_own_model
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Unsupported
from multikv_models.own.model import OwnModel

TOKENS = tuple(range(40, 72))


def judge(model, backend, scenario="mixed"):
    trial = Named(model.topology, scenario=scenario).trial(load_candidate(("--backend", backend)))
    return judge_own_model(trial, model)


def kinds_of(topology):
    for cache in topology.caches:
        if cache.name.endswith(".indexer"):
            yield "indexer"
        else:
            yield cache.keep if cache.kind == "kv" else cache.kind
    yield from ("borrowed" for _ in topology.borrows)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_its_uncached_logits(family):
    model = miniature_of(family)
    assert set(kinds_of(model.topology)) == FAMILIES[family][1]
    assert judge(model, "optimized:numba") <= TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_losing_any_part_moves_the_logits(family):
    anatomy, start = miniature_of(family).anatomy, 31 if miniature_of(family).stepwise else 23
    _, _, kept = anatomy.advance({}, 0, TOKENS[:start])
    right, _, _ = anatomy.advance(kept, start, TOKENS[start:])
    for part in anatomy.parts:
        lost = kept | {part: torch.zeros_like(kept[part])}
        wrong, _, _ = anatomy.advance(lost, start, TOKENS[start:])
        assert (wrong - right).abs().max() > 10 * TOLERANCE, part


@pytest.mark.parametrize(
    ("fault", "family", "scenario"),
    [
        ("F08", "qwen3_next", "chunked-prefill"),
        ("F16", "mamba2", "preemption"),
        ("F22", "kimi_linear", "mixed"),
        ("F27", "lfm2", "rollback"),
        ("F29", "qwen3_next", "chunked-prefill"),
    ],
)
def test_a_fault_shows(fault, family, scenario):
    model = miniature_of(family)
    assert judge(model, "reference", scenario) <= TOLERANCE
    trial = Named(model.topology, scenario=scenario).trial(
        load_candidate(("--backend", f"fault:{fault}"))
    )
    with pytest.raises(Mismatch), trial.judging("forward"):
        judge_own_model(trial, model)


def test_a_fault_of_transformers_is_not_the_backends():
    """This Llama goes wrong on a step of 13 tokens, a length that no probe has."""
    model = OwnModel(config_of("llama"), TOLERANCE)

    def spoil(_module, _inputs, output):
        return output + 1 if output.shape[1] == 13 else output

    model.model.lm_head.register_forward_hook(spoil)
    with pytest.raises(Unsupported, match="transformers itself"):
        judge(model, "reference", "chunked-prefill")


def test_a_model_that_cannot_continue_with_several_tokens_goes_one_at_a_time(monkeypatch):
    from transformers import LlamaForCausalLM

    forward = LlamaForCausalLM.forward

    def forgetful(self, input_ids, cache=None, **options):
        is_wrong = cache is not None and cache.get_seq_length() and input_ids.shape[1] > 1
        output = forward(self, input_ids, cache=cache, **options)
        output["logits"] = output["logits"] + bool(is_wrong)
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", forgetful)
    model = OwnModel(config_of("llama"), TOLERANCE)
    assert model.stepwise
    assert judge(model, "reference", "chunked-prefill") <= TOLERANCE


def test_a_nested_config_in_a_folder_at_all_five_levels(multikv, save):
    text = config_of("gpt_oss") | {"attn_implementation": "somebody/kernel", "num_labels": 10**9}
    config = {"model_type": "new", "auto_map": {"AutoConfig": "code.Config"}, "text_config": text}
    folder = save("model/config.json", config).parent
    (folder / "code.py").write_text("raise SystemExit(9)")
    cases = ("--case", "*/*/published-block", "--case", "*/*/preemption-*")
    result = multikv("check", "--model", folder, "--backend", "reference", "-n", 0, *cases)
    assert result.exit_code == 0, result.output
    assert "gpt_oss-miniature" + " 1 ok" * 5 in " ".join(result.output.split())


def test_the_flat_config_of_a_multimodal_family_is_its_texts():
    model = OwnModel(config_of("gemma4_text") | {"model_type": "gemma4"}, TOLERANCE)
    assert model.topology == miniature_of("gemma4_text").topology


def test_a_null_is_not_a_default(save):
    from multikv_conformance.suite.catalogue import own_model
    from multikv_models.own.config import read_model

    config = read_model(save("c.json", config_of("mistral") | {"sliding_window": None}))
    assert set(kinds_of(own_model(config).topology)) == {"all"}


@pytest.mark.parametrize(("fault", "level"), [("F29", "forward"), ("F08", "index")])
def test_the_line_again_replays_a_failure(multikv, save, fault, level):
    path = save("my model.json", config_of("qwen3_next"))
    options = ("--backend", f"fault:{fault}", "--level", level, "-n", 0)
    if level == "forward":  # only a thorough run has this check
        options += ("--thorough", "--case", "*/*/chunked-prefill-vllm-pools")
    first = multikv("check", "--model", path, *options).output
    again = next(line for line in first.splitlines() if "again:" in line)
    second = multikv(*shlex.split(again)[2:])
    assert second.exit_code == 1
    assert second.output.splitlines()[1] == first.splitlines()[1]


def test_a_family_with_miniatures_runs_those(multikv, save):
    from multikv_models.miniatures import MINIATURES

    path = save("c.json", dict(MINIATURES["deepseek-miniature"].config))
    result = multikv("check", "--model", path, "--backend", "reference", "--level", "index")
    rows = {line.split()[0] for line in result.output.splitlines() if " ok" in line}
    assert (result.exit_code, rows) == (0, {"deepseek-miniature", "deepseek-deep"})


def test_a_gemma_config_is_checked_on_its_own_miniature(multikv, save):
    path = save("c.json", config_of("gemma4_text"))
    result = multikv("check", "--model", path, "--backend", "reference", "--level", "index")
    rows = {line.split()[0] for line in result.output.splitlines() if " ok" in line}
    assert (result.exit_code, rows) == (0, {miniature_of("gemma4_text").topology.name})


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ([], "must be a JSON object"),
        ({}, "model_type: is missing"),
        ({"model_type": "mine"}, "'mine' cannot be checked: transformers does not have it"),
        ({"model_type": "t5"}, "'t5' cannot be checked: transformers has no causal language model"),
        ({"model_type": "rwkv", "num_hidden_layers": 2}, "has a cache class of its own"),
        ({"model_type": "recurrent_gemma", "num_hidden_layers": 3}, "outside its cache"),
        ({"model_type": "llama", "hidden_size": "wide"}, "transformers refuses the config"),
        ({"model_type": "llama", "head_dim": 2**30}, "its miniature stays too large"),
        ({"model_type": "gpt_neo", "attention_types": [[["local"], 10**9]]}, "[0][1]: is more"),
    ],
)
def test_refusals(multikv, save, config, cause):
    path = save("c.json", config)
    result = multikv("check", "--model", path, "--backend", "reference")
    assert result.exit_code == 2
    assert result.output.startswith(f"multikv: {path}: ")
    assert cause in result.output


def test_a_billion_layers_are_refused_before_torch_is_imported(save):
    path = save("c.json", {"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}})
    command = [sys.executable, "-X", "importtime", "-m", "multikv_cli", "check", "--model", path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "text_config.num_hidden_layers: is more than the limit" in result.stderr
    assert " torch\n" not in result.stderr
