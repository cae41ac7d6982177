"""The ways in which SGLang is known to fail. Each has a saved case, a reproducer and a row in
docs/sglang.md.

A kind is recognised by its symptom and by the input that causes it, both: the same symptom on
other input is a new failure.
"""

import re
from itertools import accumulate
from pathlib import Path

from multikv_conformance.backends.sglang.settings import Launch, launch_of
from multikv_conformance.verdict.finding import Finding
from multikv_contract import Case, Submit, Workload
from multikv_reference.plan import plan
from multikv_reference.sizes import round_up

CASES = Path(__file__).parent / "reproducers"
KINDS = {
    "session-draft-row": "after drafts, a streaming session keeps a row that was never computed",
    "session-deadlock": "streaming sessions that wait for their next turn fill a pool",
    "session-dfs-weight": "the policy dfs-weight crashes on a streaming session's next turn",
    "session-preempted": "a preempted streaming session keeps the row that its preemptor needs",
    "state-tracked-twice": "two overlapped steps of drafts save their states in one slot",
}


def known_failure(case: Case, finding: Finding) -> str | None:
    if case.workload is None:
        return None
    launch = launch_of(plan(case.topology, case.options), case.options, case.workload.serving)
    kind = _kind(launch, case.workload, finding)
    return kind and f"SGLang's known failure {kind}: {KINDS[kind]}"


def _kind(launch: Launch, workload: Workload, finding: Finding) -> str | None:
    flags, difference = launch.flags, finding.difference
    sessions = [request for request in workload.requests if launch.streams(request)]
    width = flags.get("speculative_num_draft_tokens", 0)
    read = re.search(r"request ([^,]+), token (\d+), group \d+ \((\w+)", finding.subject)
    if read and finding.checker == "reads" and read[3] == "state":
        crosses_twice = flags["mamba_track_interval"] < 2 * width
        overlaps = not flags["disable_overlap_schedule"]
        return "state-tracked-twice" if crosses_twice and overlaps else None
    if read and finding.checker == "reads" and width:
        ends = [end for each in sessions if each.request == read[1] for end in _ends(each)[:-1]]
        return "session-draft-row" if int(read[2]) + 1 in ends else None
    if sessions and "_VirtualNode" in difference and flags.get("schedule_policy") == "dfs-weight":
        return "session-dfs-weight"
    if sessions and "alloc_req_slots runs out of memory" in difference:
        preempts = "enable_priority_scheduling" in flags
        return "session-preempted" if preempts > ("disable_priority_preemption" in flags) else None
    is_stuck = difference.startswith("never ends") or "Out of memory even after" in difference
    if is_stuck and _may_fill_a_pool(launch, workload, sessions):
        return "session-deadlock"
    return None


def _ends(request: Submit) -> list[int]:
    """A session's length after each of its turns."""
    prompts = [request.prompt, *(turn.prompt for turn in request.turns)]
    turns = zip(prompts, request.answers(), strict=True)
    return list(accumulate(len(prompt) + len(answer.output) for prompt, answer in turns))


def _may_fill_a_pool(launch: Launch, workload: Workload, sessions: list[Submit]) -> bool:
    """Whether what the sessions keep may leave too little for another request."""
    flags, page = launch.flags, launch.flags["page_size"]
    ahead = 2 * flags.get("speculative_num_draft_tokens", 0) + page
    others = [_ends(each)[-1] for each in workload.requests if each not in sessions]
    lengths = [*(_ends(each)[-1] for each in sessions), *sorted(others)[-1:]]
    room = flags["max_total_tokens"] * flags.get("swa_full_tokens_ratio", 1)
    is_short = sum(round_up(length + ahead, page) for length in lengths) > room
    is_short |= 5 * len(lengths) > flags.get("max_mamba_cache_size", 5 * len(lengths))
    return bool(sessions) and len(lengths) > 1 and is_short
