"""Real vLLM as a backend: its planner, scheduler and kernels, on a CPU. See docs/vllm.md."""

from functools import partial
from importlib import import_module
from inspect import getfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from multikv_conformance.backends.vllm import device, known
from multikv_conformance.backends.vllm.config import settings_of
from multikv_conformance.backends.vllm.known_workloads import kind_in_workload
from multikv_conformance.backends.vllm.model_runner import SLOW_SETTINGS
from multikv_conformance.backends.vllm.plan import probe_settings, vllm_plan
from multikv_conformance.backends.vllm.probe import load_vllm
from multikv_conformance.backends.vllm.scheduler import VllmScheduler
from multikv_conformance.verdict.finding import Finding
from multikv_contract import Ability, Case, Index, Options, Plan, Serving, Topology

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Strict", "VllmBackend"]


class VllmBackend:
    """A failure of a known kind is a skip under its name, which the suite counts and goes past."""

    policies: tuple[str, ...] = ("published", "vllm")
    layouts = ("block", "layer")
    parallelism = ("pipeline", "dcp")
    slow_settings = SLOW_SETTINGS
    strict = False
    precision, interpreted, features = "cache", True, ("padding", "parts")
    page_layouts = ("token_major", "head_major", "value_major", "channel_major", "history_major")

    def __init__(self) -> None:
        self._vllm = load_vllm()
        self.name = f"vllm {self._vllm.version}"
        self.source = Path(getfile(import_module("vllm"))).parent
        self.settings = settings_of(self._vllm)
        scores = hasattr(self._vllm.Request, "get_prefix_cache_hit_limit")
        self.abilities = tuple(each for each in get_args(Ability) if scores or each != "max_hit")
        kernels = () if device.set_up() else ("store", "forward")
        self.levels = (*["plan"] * self._vllm.plans, "allocate", *kernels)
        if self._vllm.plans:
            probe_settings(self._vllm)

    def plan(self, topology: Topology, options: Options) -> Plan:
        if self.strict:
            return vllm_plan(self._vllm, topology, options)
        return known.recognising(partial(vllm_plan, self._vllm), topology, options)

    def scheduler(
        self, topology: Topology, plan: Plan, options: Options, serving: Serving
    ) -> VllmScheduler:
        return VllmScheduler(self._vllm, topology, plan, options, serving)

    def store(self, topology: Topology, plan: Plan, index: Index, memory: "Tensor") -> Any:
        from multikv_conformance.backends.vllm.kernels.store import KernelStore

        return KernelStore(topology, plan, index, memory, strict=self.strict)

    def known_failure(self, case: Case, finding: Finding) -> str | None:
        if self.strict:
            return None
        kind = known.kind_in_plan(case, finding) or kind_in_workload(case, finding, self.scheduler)
        return kind and str(known.KnownFailure(kind))


class Strict(VllmBackend):
    """Knows of no failure, so that a reproducer fails in full."""

    strict = True
