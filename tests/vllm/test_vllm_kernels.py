"""vLLM's Triton kernels as a store: their known failures, and kernels that are wrong or missing."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from multikv_conformance.backends.vllm import VllmBackend, device
from multikv_conformance.backends.vllm.known import IN_KERNELS, REPRODUCERS, KnownFailure
from multikv_conformance.golden.check import golden_trial, load_cases
from multikv_conformance.runner.named import Named
from multikv_conformance.runner.survey import reproduce
from multikv_conformance.verdict.finding import Mismatch
from multikv_conformance.verdict.serving import refusals
from multikv_models.miniatures import MINIATURES

SCRIPTS = Path(__file__).parents[2] / "reproducers" / "vllm"
CONVOLUTION = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
SYMPTOMS = {
    "table-overread": "reads out of bounds, .* past block_tables_ptr",
    "twice-stored-result": "races on (segm_)?output_ptr",
    "freed-chunk-nan": "NaN",
    "freed-scale-nan": "NaN",
}


@pytest.fixture(autouse=True)
def _interpreted(real_vllm):
    if real_vllm.triton_obstacle:
        pytest.skip(real_vllm.triton_obstacle)


def run_qwen(candidate):
    named = Named(MINIATURES["qwen-miniature"].topology, scenario="short")
    return named.trial(candidate).run("store")


@contextmanager
def replaced(monkeypatch, name, change):
    module = device.find(CONVOLUTION)
    with monkeypatch.context() as patch:
        patch.setattr(module, name, change(getattr(module, name)))
        yield


@pytest.mark.parametrize("kind", IN_KERNELS)
def test_a_known_failure_costs_only_its_call(vllm_candidate, kind):
    strict = reproduce(kind)
    assert strict.status == "known"
    assert re.search(SYMPTOMS[kind], str(strict.finding))
    (case,) = load_cases(REPRODUCERS / f"{kind}.json").values()
    notes = golden_trial(case, vllm_candidate).run("store")
    assert any(str(KnownFailure(kind)) in line for line in refusals(notes))
    assert any("unified_attention" in key for key in notes.served)


def test_a_script_shows_each_without_multikv():
    paths = [SCRIPTS / f"{kind.replace('-', '_')}.py" for kind in IN_KERNELS]
    assert [path for path in paths if "multikv" in path.read_text()] == []
    each = "import runpy, sys\nfor path in sys.argv[1:]: print(runpy.run_path(path)['main']())"
    done = subprocess.run([sys.executable, "-c", each, *paths], capture_output=True, text=True)
    words = re.findall(r"^(FAULT|ok|\d$)", done.stdout, re.MULTILINE)
    assert words == ["FAULT", "1"] * len(paths), done.stdout + done.stderr


def test_a_wrong_kernel_is_named(vllm_candidate, monkeypatch):
    def always_continuing(kernel):
        def wrong(*given, has_initial_state, **named):
            return kernel(*given, has_initial_state=has_initial_state | True, **named)

        return wrong

    with (
        replaced(monkeypatch, "causal_conv1d_fn", always_continuing),
        pytest.raises(Mismatch) as raised,
    ):
        run_qwen(vllm_candidate)
    assert "causal_conv1d_fn" in str(raised.value.finding)


def test_a_changed_signature_is_a_gap_and_leaves_the_state_alone(vllm_candidate, monkeypatch):
    with replaced(monkeypatch, "causal_conv1d_fn", lambda _: lambda inputs, novelty: None):
        gaps = refusals(run_qwen(vllm_candidate))
    assert any("causal_conv1d_fn does not fit the adapter" in gap for gap in gaps)


def test_a_field_that_a_stand_in_lacks_is_a_gap(vllm_candidate, monkeypatch):
    with replaced(
        monkeypatch, "causal_conv1d_fn", lambda _: lambda *_, **__: SimpleNamespace().new
    ):
        gaps = refusals(run_qwen(vllm_candidate))
    assert any("reads new, which the adapter's stand-in lacks" in gap for gap in gaps)


def test_a_missing_kernel_is_a_gap(vllm_candidate, monkeypatch):
    monkeypatch.delattr(device.find(CONVOLUTION), "causal_conv1d_fn")
    gaps = refusals(run_qwen(vllm_candidate))
    assert any(f"lacks {CONVOLUTION}.causal_conv1d_fn" in gap for gap in gaps)


def test_without_the_interpreter_it_lacks_the_store(real_vllm, monkeypatch):
    monkeypatch.setattr(device, "set_up", lambda: "triton is not installed")
    assert VllmBackend().levels == ("plan", "allocate")
