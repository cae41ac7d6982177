"""Real vLLM as a backend: its planner and its `KVCacheManager`, on a CPU. See docs/vllm.md."""

from functools import partial

from multikv_conformance.backends.vllm.allocate import VllmAllocator
from multikv_conformance.backends.vllm.known import recognising
from multikv_conformance.backends.vllm.plan import probe_settings, vllm_plan
from multikv_conformance.backends.vllm.probe import load_vllm
from multikv_contract import Options, Plan, Topology

__all__ = ["Strict", "VllmBackend"]


class VllmBackend:
    """A failure of a known kind raises `KnownFailure`, which the suite counts and goes past."""

    levels = ("plan", "allocate")
    policies: tuple[str, ...] = ("published", "vllm")
    layouts = ("block", "layer")
    block_ids = "own"
    strict = False

    def __init__(self) -> None:
        self._vllm = load_vllm()
        self.name = f"vllm {self._vllm.version}"
        probe_settings(self._vllm)

    def plan(self, topology: Topology, options: Options) -> Plan:
        if self.strict:
            return vllm_plan(self._vllm, topology, options)
        return recognising(partial(vllm_plan, self._vllm), topology, options)

    def allocator(self, plan: Plan, options: Options) -> VllmAllocator:
        return VllmAllocator(self._vllm, plan, options, strict=self.strict)


class Strict(VllmBackend):
    """Knows of no failure, so that a reproducer fails in full."""

    strict = True
