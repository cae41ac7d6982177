"""Backends that break no rule, and on which a plain "passed" would say too much."""

from dataclasses import replace

from multikv_conformance.backends.candidate import ScheduledReference
from multikv_contract import OutOfMemory, Unsupported
from multikv_reference import ReferenceBackend

REFERENCE = ReferenceBackend()


class NeverPlans:
    def plan(self, topology, options):
        raise Unsupported("not written yet")


class AlwaysRaises:
    def plan(self, topology, options):
        raise RuntimeError("no")


class Packer:
    plan = REFERENCE.plan


class SingleCaches:
    policies, layouts = ("own",), ("block",)

    def plan(self, topology, options):
        if topology.caches[1:]:
            raise OutOfMemory("too many")
        return REFERENCE.plan(topology, replace(options, policy="vllm"))


class HalfTheMemory:
    policies, layouts = ("own",), ("block",)

    def plan(self, topology, options):
        half = options.memory_bytes // 2
        return REFERENCE.plan(topology, replace(options, policy="vllm", memory_bytes=half))


class RoomForOne(HalfTheMemory):
    def plan(self, topology, options):
        plan = REFERENCE.plan(topology, replace(options, policy="vllm"))
        blocks = 1 + sum(group.blocks_per_request for group in plan.groups)
        return replace(plan, num_blocks=blocks, capacity_tokens=options.max_len)


class OwnIds:
    block_ids, policies, layouts = "own", ("published",), ("block",)
    allocator = REFERENCE.allocator


class NoHitsOnStates(OwnIds):
    def allocator(self, plan, options):
        caches = options.prefix_caching and all(group.keep != "state" for group in plan.groups)
        return REFERENCE.allocator(plan, replace(options, prefix_caching=caches))


class Misnamed(Packer):
    policies = ("published", "vlm")
    allocate = REFERENCE.allocator


class NeverSends(ScheduledReference):
    policies, layouts = ("published",), ("block",)

    def scheduler(self, topology, plan, options, serving):
        scheduler = ScheduledReference.scheduler(topology, plan, options, serving)
        submit = scheduler.submit
        scheduler.submit = lambda request: submit(replace(request, sends=False))
        return scheduler


class NamedLikeTheReference(NeverPlans):
    name = "reference"


class WrongOnTwoRows(ReferenceBackend):
    """Its plan fails on one row, and its index on another."""

    def plan(self, topology, options):
        plan = super().plan(topology, options)
        return replace(plan, capacity_tokens=1) if topology.name == "glm-miniature" else plan

    def index(self, topology, plan):
        index = super().index(topology, plan)
        index.size += topology.name == "qwen-miniature"
        return index
