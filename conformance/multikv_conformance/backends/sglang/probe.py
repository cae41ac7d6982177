"""Finding what the adapter needs in whichever SGLang Python imports. No version is checked."""

import logging
import os
import warnings
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from multikv_conformance.backends.sglang.absent import stand_in
from multikv_contract import BadInput, Unsupported
from multikv_optimized.paths import ask_for_interpreter

# Modules under sglang.srt, and the names that the adapter uses, overrides or replaces there.
_NEEDED = {
    "managers.scheduler": "Scheduler.event_loop_overlap Scheduler.init_ipc_channels"
    " Scheduler.init_request_receiver Scheduler.maybe_init_draft_worker Scheduler.on_idle"
    " Scheduler.is_fully_idle create_scheduler_watchdog TEST_RETRACT",
    "managers.io_struct": "BatchTokenIDOutput.output_ids_flat SessionParams.share_history",
    "managers.req": "ReqKvInfo.kv_allocated_len ReqKvInfo.mamba_ping_pong_empty",
    "managers.req_types": "MultimodalDataItem MultimodalProcessorOutput.build_padded_input_ids",
    "managers.overlap_utils": "gather_spec_extras",
    "runtime_context": "publish reset_context SpawnRanks ParallelContext.override_permanently",
    "distributed.bootstrap": "init_parallel_runtime init_layer_runtime",
    "model_executor.model_runner": "ModelRunner.load_model ModelRunner.init_attention_backends"
    " ModelRunner.init_cuda_graphs ModelRunner.prewarm_sampling",
    "model_executor.forward_mode": "ForwardMode",
    "configs.linear_attn_model_registry": "register_linear_attn_model",
    "layers.attention.hybrid_linear_attn_backend": "MambaAttnBackendBase.forward_state_slots",
    "mem_cache.allocation": "assign_req_to_token_pool_func",
    "mem_cache.kv.alloc.runner_ids": "RunnerIds.ids_in RunnerIds.write_ids RunnerIds.state_ids",
    "mem_cache.l2_transfer": "L2TransferEngine",
    "speculative.spec_utils": "prepare_mamba_track_for_verify commit_mamba_states_after_verify",
}
_HOW = "`./nox -s sglang` installs one; to use your own, put its python/ folder on PYTHONPATH"


@cache
def load_sglang() -> tuple[str, Path]:
    """Its version and its folder."""
    spec = find_spec("sglang")
    if spec is None or spec.origin is None:  # any folder called sglang is a namespace package
        raise BadInput(f"SGLang is not installed. {_HOW}", "--backend")
    folder = Path(spec.origin).parent
    _set_up(folder)
    try:
        with warnings.catch_warnings(action="ignore"):
            version = getattr(import_module("sglang"), "__version__", "of unknown version")
            if missing := list(_missing()):
                cause = f"SGLang {version} in {folder} lacks {', '.join(missing)}"
                raise BadInput(cause, "--backend")
            import_module(f"{__package__}.scheduler")
    except ImportError as error:
        raise BadInput(f"SGLang in {folder} cannot be imported: {error}", "--backend") from None
    return version, folder


def _set_up(folder: Path) -> None:
    try:
        ask_for_interpreter()
    except Unsupported as refusal:
        raise BadInput(f"SGLang's kernels cannot run: {refusal}", "--backend") from None
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = __package__  # and none of its own is imported
    import_module("transformers")  # first, or it would take the stand-ins for real packages
    stand_in()
    logging.getLogger("sglang").setLevel(logging.CRITICAL)
    logging.getLogger().addFilter(lambda line: not Path(line.pathname).is_relative_to(folder))
    warnings.filterwarnings("ignore", module=r"sglang\.")


def _missing() -> Iterator[str]:
    for path, names in _NEEDED.items():
        try:
            module = import_module(f"sglang.srt.{path}")
        except ModuleNotFoundError as error:
            if not f"sglang.srt.{path}.".startswith(f"{error.name}."):
                raise
            yield f"sglang.srt.{path}"
            continue
        for name in names.split():
            owner, _, member = name.rpartition(".")
            if not hasattr(getattr(module, owner, None) if owner else module, member):
                yield f"{path}.{name}"
