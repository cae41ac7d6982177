"""vLLM's kernels of sparse attention: each is reached, and a fault in one is found and named."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from multikv_conformance.backends.vllm import device
from multikv_conformance.suite.catalogue import catalogue
from multikv_conformance.suite.settings import Settings
from multikv_conformance.verdict.finding import Mismatch
from multikv_conformance.verdict.serving import refusals

KPOOL = "vllm.models.glm5next.nvidia.ops.kpool_compress"
REACHED = {
    "glm-rows": (
        "kpool_seed_tail_cache (nvidia)",
        "kpool_seed_tail_cache (amd)",
        "kpool_decode_update_and_maybe_write_cache_batched (nvidia)",
        "kpool_decode_update_and_maybe_write_cache_batched (amd)",
        "kpool_compress_and_write_cache",
        "expand_pools_and_append_tail (nvidia)",
        "expand_pools_and_append_tail (amd)",
        "triton_convert_req_index_to_global_index",
        "compress_norm_rope_store_triton",
        "indexer_k_quant_and_cache_triton",
        "cp_gather_indexer_k_quant_cache_triton",
        "rocm_fp8_paged_mqa_logits_triton",
        "causal_conv1d_planar",
    ),
    "qwen-rows": (
        "qsa_store_cache_rows",
        "qsa_compress_groups_with_ratio",
        "qsa_prepare (pooling)",
        "qsa_prepare (the ring)",
        "qsa_prepare (the compressed cache)",
        "qsa_prepare (keys and values)",
        "qsa_select_paged_decode",
        "qsa_select_paged_prefill",
        "expand_qsa_block_indices",
        "ple_conv (prefill)",
        "ple_conv (decode)",
        "ple_conv (spec)",
    ),
    "deepseek-rows": (
        "quantize_and_insert_k_cache",
        "compress_norm_rope_store_triton",
        "compress_norm_rope_store_two_stage_triton (pooling)",
        "dequantize_and_gather_k_cache",
        "build_flashinfer_mixed_sparse_indices",
        "rocm_sparse_attn_decode (whole)",
        "rocm_sparse_attn_decode (split)",
        "rocm_sparse_attn_decode_bf16",
        "xpu_sparse_decode_fp8",
    ),
}
# The case, the module, a piece of its source, what replaces that, and words of the failure.
FAULTS = {
    "dense-stride": ("glm-rows", KPOOL, "tail_kv_cache.stride(0)", "2048", "kpool_"),
    "narrow-offset-through-a-chosen-pointer": (
        "qwen-rows",
        "vllm.models.qwen4_exp.nvidia.ops.qsa_prepare",
        "(state_block, 0).to(tl.int64)",
        "(state_block, 0)",
        "_qsa_prepare_kernel.* out of bounds",
    ),
    "padding-slot": (
        "deepseek-rows",
        "vllm.models.deepseek_v4.common.ops.save_partial_states",
        "slot_id < 0",
        "slot_id < -1",
        "save_partial_states",
    ),
}


@pytest.fixture(autouse=True)
def _interpreted(real_vllm):
    if real_vllm.triton_obstacle:
        pytest.skip(real_vllm.triton_obstacle)


def run(candidate, row):
    checks = catalogue(candidate, Settings((candidate.arguments,), levels=("store",)))
    (check,) = (each for each in checks if each.case == f"{row}/store/arithmetic")
    return check.run()


@pytest.mark.parametrize("row", REACHED)
def test_each_kernel_serves_a_call(vllm_candidate, row):
    served = " ".join(run(vllm_candidate, row).served)
    assert [name for name in REACHED[row] if name not in served] == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_kernel_is_found(vllm_candidate, monkeypatch, tmp_path, fault):
    row, name, right, wrong, words = FAULTS[fault]
    source = Path(device.find(name).__file__).read_text()
    assert right in source
    (tmp_path / "faulty.py").write_text(source.replace(right, wrong))
    spec = importlib.util.spec_from_file_location(name, tmp_path / "faulty.py")
    monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[name])
    with pytest.raises(Mismatch) as raised:
        run(vllm_candidate, row)
    assert re.search(words, str(raised.value.finding))


def test_a_missing_kernel_is_a_gap(vllm_candidate, monkeypatch):
    monkeypatch.delattr(device.find(KPOOL), "kpool_compress_and_write_cache")
    gaps = refusals(run(vllm_candidate, "glm-rows"))
    assert any(f"lacks {KPOOL}.kpool_compress_and_write_cache" in gap for gap in gaps)
