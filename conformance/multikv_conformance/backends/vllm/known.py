"""The ways in which vLLM is known to fail. Each has a reproducer, and a row in docs/found.md.

A kind is recognised by its symptom and by the input that causes it, both: the same symptom on
other input is a new failure.
"""

import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from multikv_conformance.answers import plan_answer
from multikv_conformance.backends.candidate import REFERENCE
from multikv_conformance.measures import has_slack
from multikv_conformance.verdict.finding import Finding
from multikv_contract import (
    Case,
    IncompatiblePages,
    LatentCache,
    Options,
    Plan,
    PlanRefused,
    StateCache,
    Topology,
    Unsupported,
)
from multikv_reference.ranks import each_stage, stage_caches
from multikv_reference.sizes import buckets, page_bytes, retention

Planner = Callable[[Topology, Options], Plan]

REPRODUCERS = Path(__file__).parent / "reproducers"
# These are of the level store.
IN_KERNELS = {
    "table-overread": "unified attention reads a whole tile of a block table, past the table's end",
    "twice-stored-result": "with 5 or 7 query heads to a group, two programs store one result",
    "freed-chunk-nan": "attention within a chunk multiplies a freed block's NaN by zero",
    "freed-scale-nan": "attention within a window multiplies a freed block's scale by zero",
}
KINDS = {
    **IN_KERNELS,
    "empty-part": "a bucket of several page sizes is split into a part with no cache",
    "lost-caches": "a bucket with unequal columns loses caches when it is split",
    "padded-page-grown": "a padded page is given a larger block, and misses the common size",
    "overlapping-strides": "equal pages with unequal strides share bytes under layout layer",
    "page-without-row": "promotion gives a compressed cache a block too small for one row",
    "page-align-wins": "a latent's page_align replaces its page_bytes",
    "empty-stage": "a pipeline stage with no cache stops the planner",
    "hit-before-chunk": "a chunk that is no multiple of its block gets a hit without its blocks",
    "drafts-outrun-state": "drafts that span a whole state block lose the running state",
    "unrun-victim": "a request that is scheduled and then preempted leaves unwritten blocks cached",
    "session-state": "a session's next turn goes on from the wrong state after drafts or a stop",
    "session-deadlock": "sessions that wait with their blocks fill the pool, and none is preempted",
    "unplanned-blocks": "a request needs a few blocks more than the start-up check counts",
    "draft-slot-stall": "a step of one block has no room for a block beside a draft model's slot",
    "load-reserve": "with drafts, a load wants more blocks than the start-up check counts",
    "lookahead-stall": "a prefill stops for good between a state's block and a drafter's lookahead",
    "uncounted-state-load": "a synchronous load takes a state block that was not counted",
    "lookahead-hashes": "without full attention, a hit is sought among hashes not yet made",
    "load-deadlock": "loads reserve too little for a window or a state, and wait for each other",
    "failed-load-token": "after a failed synchronous load, a token in flight is taken as real",
    "split-grid": "with unequal blocks, a prompt's last state is not saved where a hit can use it",
    "slots-wrap": "a slot past 2**31 wraps, for it is computed in 32 bits",
    "unpinned-copies": "without pinned memory, two block copies in one step get wild addresses",
    "padded-first-token": "a prompt of one token is padded with drafts, which stay in its state",
    "decode-as-prefill": "a Mamba2 decode that is sorted after a prefill loses its accepted drafts",
    "checkpoint-on-state": "with drafts, a checkpoint in mid-prompt overwrites the running state",
    "dynamic-capture": "Mamba2 fails an assertion when graphs for fewer drafts are captured",
}


class KnownFailure(Unsupported):
    """A failure of one of the `KINDS`."""

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.kind = kind

    def __str__(self) -> str:
        return f"vLLM's known failure {self.kind}: {KINDS[self.kind]}"


def recognising(planner: Planner, topology: Topology, options: Options) -> Plan:
    """The planner's answer, unless it goes wrong in a known way."""
    try:
        answer = _answer(planner, topology, options)
    except (AssertionError, StopIteration, ValueError) as error:
        if _stops_on_empty_stage(error, topology, options):
            raise KnownFailure("empty-stage") from error
        if isinstance(error, ValueError):
            raise
        if kind := _kind_of_stop(error, topology):
            raise KnownFailure(kind) from error
        if _ignores_page_bytes(planner, None, topology, options):
            raise KnownFailure("page-align-wins") from error
        raise
    if _promotes_below_a_row(answer, topology, options):
        raise KnownFailure("page-without-row")
    if _ignores_page_bytes(planner, answer, topology, options):
        raise KnownFailure("page-align-wins")
    if isinstance(answer, PlanRefused):
        raise answer
    return answer


def kind_in_plan(case: Case, finding: Finding) -> str | None:
    aligns = {cache.stride_align for cache in case.topology.caches}
    overlaps = finding.rule.startswith("Invariant 4") and case.options.layout == "layer"
    return "overlapping-strides" if overlaps and len(aligns) > 1 else None


def _answer(planner: Planner, topology: Topology, options: Options) -> Plan | PlanRefused:
    try:
        return planner(topology, options)
    except PlanRefused as refusal:
        return refusal


def _promotes_below_a_row(answer: Plan | PlanRefused, topology: Topology, options: Options) -> bool:
    """Such a plan may also be refused for its memory, which hides the page."""
    rows = {cache.name: getattr(cache, "tokens_per_row", 1) for cache in topology.caches}
    if isinstance(answer, Plan) and all(
        group.block_tokens >= rows.get(name, 1) for group in answer.groups for name in group.caches
    ):
        return False
    ours = _answer(REFERENCE.plan, topology, options)
    return not isinstance(answer, IncompatiblePages) and "holds no row" in str(ours)


def _ignores_page_bytes(
    planner: Planner, answer: Plan | PlanRefused | None, topology: Topology, options: Options
) -> bool:
    """Whether the answer is wrong or missing, and comes right once no latent has two paddings."""
    caches = tuple(
        replace(cache, page_align=1)
        if isinstance(cache, LatentCache) and cache.page_bytes
        else cache
        for cache in topology.caches
    )
    if caches == topology.caches or (answer and _is_right(answer, topology, options)):
        return False
    plain = replace(topology, caches=caches)
    return _is_right(_answer(partial(recognising, planner), plain, options), plain, options)


def _is_right(answer: Plan | PlanRefused, topology: Topology, options: Options) -> bool:
    return plan_answer(answer) == plan_answer(_answer(REFERENCE.plan, topology, options))


def _kind_of_stop(error: Exception, topology: Topology) -> str | None:
    stack = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    flexible = [
        [page_bytes(cache) for cache in bucket]
        for bucket in buckets(topology.caches)
        if retention(bucket[0])[0] in ("window", "ring")
    ]
    columns = [[pages.count(page) for page in set(pages)] for pages in flexible]
    if isinstance(error, StopIteration):
        split = stack[-2:] == ["_get_packed_kv_cache_groups", "from_layers"]
        return "empty-part" if split and any(len(c) > 1 for c in columns) else None
    if stack[-1] == "_check_exact_partition" and "miss layers" in str(error):
        return "lost-caches" if any(len(set(c)) > 1 for c in columns) else None
    if "unify_kv_cache_spec_page_size" in stack[-2:]:
        paged = (cache for cache in topology.caches if not isinstance(cache, StateCache))
        return "padded-page-grown" if any(map(has_slack, paged)) else None
    return None


def _stops_on_empty_stage(error: Exception, topology: Topology, options: Options) -> bool:
    """It fails an assertion under layout block, and finds no tensor to measure under layer."""
    where = traceback.extract_tb(error.__traceback__)[-1].name
    measures = where in ("_get_kv_cache_bytes_per_block", "_pool_bytes_per_block_from_builder")
    return measures and not all(stage_caches(topology.caches, s) for s in each_stage(options))
