"""What a workload's clients get: the tokens that the model sampled, all of them and once each."""

from multikv_conformance.judges.story import broken
from multikv_conformance.trace.shadow import Shadow
from multikv_contract import Abort, Tick, Workload, trace


def check_end(shadow: Shadow, workload: Workload, end: trace.End) -> None:
    """Only a client aborts a request, and only a failed load fails one."""
    request = next((each for each in workload.requests if each.request == end.request), None)
    whole = [token for turn in (request.answers() if request else ()) for token in turn.output]
    excused = {
        "finished": True,
        "aborted": Abort(end.request) in workload.actions,
        "failed": any(isinstance(action, Tick) and action.fail for action in workload.actions),
    }
    difference = "" if excused[end.reason] else f"ends as {end.reason}, for no cause"
    if end.output is not None:
        expected = whole if end.reason == "finished" else whole[: len(end.output)]
        if list(end.output) != expected:
            difference = f"output: expected {expected}, got {list(end.output)}"
    if difference:
        raise broken(shadow, "progress", f"request {end.request}", difference)
