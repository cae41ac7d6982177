"""The invariants require the blocks that a worst request really holds."""

from dataclasses import replace
from itertools import product

import pytest

from multikv_conformance.cases.topologies import latent, published, state
from multikv_conformance.judges.demand import worst_request
from multikv_conformance.judges.invariants import check_plan
from multikv_conformance.verdict.finding import Mismatch
from multikv_contract import Chunk, Options
from multikv_reference import ReferenceBackend

REFERENCE = ReferenceBackend()
KEEPS = [("all", None), ("ring", None), ("state", None), ("chunk", 12)]
KEEPS += [("window", span) for span in (1, 4, 6, 30)]


def most_held(plan, options):
    """Over a step from every position, of the most tokens and of each number of drafts."""
    held = []
    for start, drafts in product(range(options.max_len), range(options.draft_tokens + 1)):
        allocator, count = REFERENCE.allocator(plan, options), options.step_tokens
        allocator.admit("a", [1])
        for at in range(0, start, count):
            allocator.step([Chunk("a", (1,) * min(count, start - at))])
        if drafts < (count := min(count, options.max_len - start)):
            held.append((allocator.step([Chunk("a", (1,) * count, drafts)]).tables[0] > 0).sum())
    return max(held)


@pytest.mark.parametrize(("keep", "span"), KEEPS)
def test_the_invariant_is_the_worst_request(keep, span):
    for size, step, length in product((1, 3, 4), (1, 2, 7, 40), (5, 21)):
        cache = state(0, block_tokens=size)
        if keep != "state":
            cache = latent("a", 0, dim=1, dtype="uint8", keep=keep, span=span, block_tokens=size)
        options = Options(
            policy="published",
            layout="block",
            memory_bytes=2**20,
            max_len=length,
            step_tokens=step,
            prefix_caching=True,
            draft_tokens=2 * (keep == "state"),
            checkpoint_blocks=1,
        )
        topology = published("one", [cache])
        plan = REFERENCE.plan(topology, options)
        (group,), most = plan.groups, most_held(plan, options)
        assert worst_request(group, options) == most <= group.blocks_per_request
        short = replace(plan, groups=(replace(group, blocks_per_request=most - 1),))
        with pytest.raises(Mismatch, match="Invariant 5"):
            check_plan(topology, options, short)
