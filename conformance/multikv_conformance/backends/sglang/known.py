"""The ways in which SGLang is known to fail. Each has a saved case, a reproducer and a row in
docs/found.md.

A kind is recognised by its symptom and by the input that causes it, both: the same symptom on
other input is a new failure.
"""

import re
from collections.abc import Iterator
from itertools import accumulate, takewhile
from operator import eq
from pathlib import Path

from multikv_conformance.backends.sglang.settings import STATES, Launch, has_tight_window, launch_of
from multikv_conformance.verdict.finding import Finding
from multikv_contract import Abort, Case, Submit, Workload
from multikv_reference.plan import plan
from multikv_reference.sizes import round_up

CASES = Path(__file__).parent / "reproducers"
KINDS = {
    "state-off-page": "after a mixed chunk, a state is cached under a shorter prefix than its own",
    "session-draft-row": "after drafts, a streaming session keeps a row that was never computed",
    "session-state-uncleared": "a session's turn that waited runs on a slot that was not cleared",
    "session-state-ahead": "a retracted streaming turn goes on from a state that has run ahead",
    "sessions-fill-pool": "streaming sessions that wait for their next turn fill a pool",
    "session-dfs-weight": "the policy dfs-weight crashes on a streaming session's next turn",
    "session-preempted": "a preempted streaming session keeps the row that its preemptor needs",
    "session-aborted": "with states, aborting a streaming session's turn crashes the scheduler",
    "state-tracked-twice": "two overlapped steps save their states in one slot",
    "window-chunks-stuck": "a prompt whose chunks outgrow the window pool waits for ever",
    "window-decode-aborted": "chunks take the window pool, and the last decode is aborted",
    "window-hit-stuck": "a request whose own hit takes its room in the window pool waits for ever",
}


def known_failure(case: Case, finding: Finding) -> str | None:
    if case.workload is None:
        return None
    launch = launch_of(plan(case.topology, case.options), case.options, case.workload.serving)
    sessions = [request for request in case.workload.requests if launch.streams(request)]
    if finding.checker == "reads":
        kind = _kind_of_start(launch, case.workload, finding) or _kind_of_read(
            launch, sessions, finding
        )
    else:
        kind = _kind_of_stop(launch, case.workload, sessions, finding) if sessions else None
        kind = kind or _kind_of_shortage(launch, case.workload, finding)
    return kind and f"SGLang's known failure {kind}: {KINDS[kind]}"


def _kind_of_start(launch: Launch, workload: Workload, finding: Finding) -> str | None:
    """It takes a match in the tree to give a waiting turn its slot."""
    if launch.flags["disable_radix_cache"] or launch.settings.get("session") == "radix":
        return None
    turns = (each for each in workload.requests if each.turns and each.max_hit is None)
    is_turn = any(f"request {each.request}, token 0," in finding.subject for each in turns)
    return "session-state-uncleared" if is_turn and "and not zeros" in finding.difference else None


def _kind_of_read(launch: Launch, sessions: list[Submit], finding: Finding) -> str | None:
    flags, width = launch.flags, launch.flags.get("speculative_num_draft_tokens", 0)
    read = re.search(r"request ([^,]+), token (\d+), group \d+ \((\w+)", finding.subject)
    held = re.search(r"holds token (\d+) of", finding.difference)
    if read and read[3] != "state":
        ends = [end for each in sessions if each.request == read[1] for end in _ends(each)[:-1]]
        return "session-draft-row" if width and int(read[2]) + 1 in ends else None
    if not read:
        return None
    interval = flags["mamba_track_interval"]
    crosses_twice = interval < 2 * max(1, width) and not flags["disable_overlap_schedule"]
    if not held:  # the other slot may never have been written
        is_unwritten = "holds nothing" in finding.difference and (int(read[2]) + 1) % interval == 0
        return "state-tracked-twice" if crosses_twice and is_unwritten else None
    ahead = int(held[1]) - int(read[2])
    is_turn = any(each.request == read[1] for each in sessions)
    was_retracted = any(f"{read[1]} released it while" in line for line in finding.changes)
    if is_turn and was_retracted and 0 < ahead <= max(1, width):
        return "session-state-ahead"
    if 0 < ahead < flags["page_size"] and "enable_mixed_chunk" in flags and not launch.shape.span:
        return "state-off-page"
    grid = launch.shape.state_chunk if ahead < 0 else None  # the other slot may have a prefill's
    return "state-tracked-twice" if crosses_twice and ahead % (grid or interval) == 0 else None


def _kind_of_stop(
    launch: Launch, workload: Workload, sessions: list[Submit], finding: Finding
) -> str | None:
    flags, difference, log = launch.flags, finding.difference, " ".join(finding.log)
    if "_VirtualNode" in difference and "dfs_weight_order" in log:
        return "session-dfs-weight" if flags.get("schedule_policy") == "dfs-weight" else None
    if "_VirtualNode" in difference and "_select_finished_checkpoint" in log:
        is_aborted = any(Abort(each.request) in workload.actions for each in sessions)
        return "session-aborted" if is_aborted else None
    if "alloc_req_slots runs out of memory" in difference:
        preempts = "enable_priority_scheduling" in flags
        return "session-preempted" if preempts > ("disable_priority_preemption" in flags) else None
    is_stuck = difference.startswith("never ends") or "Out of memory even after" in difference
    return (
        "sessions-fill-pool" if is_stuck and _may_fill_a_pool(launch, workload, sessions) else None
    )


def _kind_of_shortage(launch: Launch, workload: Workload, finding: Finding) -> str | None:
    """In a tight window pool. The request that is named may only wait behind the one at fault."""
    flags, difference = launch.flags, finding.difference
    page, chunk = flags["page_size"], flags["chunked_prefill_size"]
    if not has_tight_window(launch.shape, flags, launch.settings):
        return None
    room = flags["max_total_tokens"] * flags["swa_full_tokens_ratio"] // page * page
    span = round_up(launch.shape.span or 0, page)
    prefill = min(max(_ends(each)[-1] for each in workload.requests), span + 2 * chunk) + page
    if "Out of memory even after" in difference:
        decode = span + 2 * flags.get("speculative_num_draft_tokens", 0) + page
        return "window-decode-aborted" if prefill + decode > room else None
    if not difference.startswith("never ends"):
        return None
    # A hit locks whole nodes of the tree, and each chunk makes one.
    is_crowded_out = not flags["disable_radix_cache"] and any(
        min(hit, span + chunk - page) + min(added, max(span, chunk)) + 2 * page >= room
        for hit, added in _resumes(workload)
    )
    if is_crowded_out and (prefill < room or "stops at 0 tokens" in difference):
        return "window-hit-stuck"
    return "window-chunks-stuck" if prefill >= room else None


def _resumes(workload: Workload) -> Iterator[tuple[int, int]]:
    """For each turn, the most that it shares with an earlier one, and the tokens that it adds."""
    said: list[tuple[int, ...]] = [()]
    for turn in (turn for each in workload.requests for turn in each.answers()):
        hit = max(sum(takewhile(bool, map(eq, each, turn.prompt))) for each in said)
        said.append(turn.prompt + turn.output)
        yield hit, len(said[-1]) - hit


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
    rows = flags["max_running_requests"]
    rows = min(rows, flags.get("max_mamba_cache_size", STATES * rows) // STATES)
    is_short |= len(sessions) >= rows
    return len(lengths) > 1 and is_short
