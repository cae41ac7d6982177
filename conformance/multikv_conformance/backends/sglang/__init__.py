"""Real SGLang as a backend: its scheduler, radix cache and allocators, on a CPU.

See docs/sglang.md.
"""

from multikv_conformance.backends.sglang.known import known_failure
from multikv_conformance.backends.sglang.probe import load_sglang
from multikv_conformance.backends.sglang.settings import SETTINGS, TIGHT, launch_of
from multikv_conformance.verdict.finding import Finding
from multikv_contract import Case, Options, Plan, Serving, Topology, trace

__all__ = ["SglangBackend", "Strict"]


class SglangBackend:
    """A failure of a known kind is a skip under its name, which the suite counts and goes past."""

    levels, policies, layouts = ("allocate",), ("published",), ("block",)
    limits = ("equal_blocks", "no_chunk", "no_ring")
    abilities = ("in_flight", "drafts", "adapter", "salt", "media", "max_hit", "turns", "reset")
    settings, tight_settings, dear = SETTINGS, TIGHT, True

    def __init__(self) -> None:
        version, self.source = load_sglang()
        self.name = f"sglang {version}"

    def scheduler(
        self, topology: Topology, plan: Plan, options: Options, serving: Serving
    ) -> trace.Scheduler:
        """SGLang's configuration is global, so a new scheduler ends the use of the last."""
        from multikv_conformance.backends.sglang.scheduler import SglangScheduler

        return SglangScheduler(launch_of(plan, options, serving))

    def known_failure(self, case: Case, finding: Finding) -> str | None:
        return known_failure(case, finding)


class Strict(SglangBackend):
    """Knows of no failure, so that a saved case fails in full."""

    def known_failure(self, case: Case, finding: Finding) -> str | None:
        return None
