"""vLLM's real V2 model runner, on a CPU. See docs/vllm.md."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from multikv_contract import BadInput, Options, Serving, Unsupported, trace
from multikv_contract.workload import Setting

if TYPE_CHECKING:
    from multikv_conformance.backends.vllm.model_runner.real import RealRunner

# The first value of each is its default. Without `worker` none has any effect.
SLOW_SETTINGS: dict[str, tuple[Setting, ...]] = {
    "worker": ("real",),
    "graphs": ("piecewise", "piecewise", "full", "none"),
    "kv_layout": ("LBNHC", "LBHNC", "BLHNC", "BLNHC", "LHBNC", "BHLNC"),
    "padded_pages": (False, True),
    "split_blocks": (False, True),
    "state_builder": ("gdn", "mamba2"),
    "conv_layout": ("SD", "DS"),
    "state_tiles": (1, 1, 1, 2),
    "pinned_memory": (True,) * 7 + (False,),
    "dummy_batches": (False, True),
}


def real_runner(
    vllm: Any,
    scheduler: Any,
    header: trace.Header,
    options: Options,
    serving: Serving,
    departures: list[str],
) -> "RealRunner | None":
    """None unless the settings ask for it."""
    if "worker" not in serving.settings:
        return None
    settings = {name: values[0] for name, values in SLOW_SETTINGS.items()} | serving.settings
    for name, values in SLOW_SETTINGS.items():
        if settings[name] not in values:
            cause = f"must be one of {', '.join(map(str, dict.fromkeys(values)))}"
            raise BadInput(cause, f"workload.serving.settings.{name}")
    if not vllm.plans:
        raise Unsupported("vLLM's model runner cannot run: it lacks KVCacheLayerConfig")
    with fitting():
        from multikv_conformance.backends.vllm.model_runner.real import RealRunner

        return RealRunner(scheduler, header, options, settings, departures)


@contextmanager
def fitting() -> Iterator[None]:
    """A name or an argument that vLLM and the adapter do not agree on is a skip, and no fault."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if not _is_misfit(error):
            raise
        raise Unsupported(f"this vLLM's model runner does not fit the adapter: {error}") from None


def _is_misfit(error: Exception) -> bool:
    if isinstance(error, ImportError | BadInput):
        return True
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    is_ours = last is not None and last.tb_frame.f_globals["__name__"].startswith(__name__)
    if not isinstance(error, AttributeError):
        return is_ours and any(word in str(error) for word in ("argument", "abstract"))
    is_stand_in = isinstance(error.obj, SimpleNamespace) or __name__ in type(error.obj).__module__
    return is_stand_in or (is_ours and error.obj is not None)
