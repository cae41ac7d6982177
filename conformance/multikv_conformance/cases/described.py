"""The workload that a case's events describe, and what a workload asks of a scheduler."""

from dataclasses import dataclass

from multikv_conformance.cases.script import Script
from multikv_conformance.verdict.finding import Inapplicable
from multikv_contract import (
    Abort,
    Admit,
    Batch,
    Case,
    Fork,
    Free,
    Options,
    Plan,
    Rollback,
    Serving,
    Submit,
    Tick,
    Workload,
)


@dataclass
class _Said:
    """A request's prompt, and the most that it has computed."""

    name: str
    prompt: tuple[int, ...]
    tokens: tuple[int, ...] = ()

    def submit(self, max_len: int) -> Submit:
        text = (self.tokens + self.prompt[len(self.tokens) :])[: max_len - 1]
        return Submit(self.name, text[: len(self.prompt)], (*text[len(self.prompt) :], 0))


def abilities_used(options: Options, workload: Workload) -> set[str]:
    serving, requests = workload.serving, workload.requests
    uses = {
        "in_flight": serving.steps_in_flight > 1,
        "drafts": options.draft_tokens,
        "lookahead": serving.lookahead,
        "max_hit": any(request.max_hit is not None for request in requests),
        "load": any(request.remote for request in requests),
        "send": any(request.sends for request in requests),
        "reset": any(isinstance(action, Tick) and action.reset for action in workload.actions),
    }
    for name in ("adapter", "salt", "media", "turns"):
        uses[name] = any(getattr(request, name) for request in requests)
    return {name for name, is_used in uses.items() if is_used}


def described_workload(case: Case, plan: Plan) -> Workload:
    """A request says what its steps said. A step is a tick, and a fork another request.

    What the reference refuses is left out, and so are preemptions, which are the engine's choice.
    """
    script, live = Script(plan, case.options), dict[str, _Said]()
    actions: list[_Said | Abort | Tick] = []
    last_step = 0
    for number, event in enumerate(case.events):
        before = dict(script.requests)
        if not script.attempt(event):
            continue
        if isinstance(event, Admit | Fork):
            name = event.child if isinstance(event, Fork) else event.request
            prompt = event.prompt if isinstance(event, Admit) else script.requests[name].tokens
            live[name] = _Said(f"{name}-{number}", prompt or (0,))
            actions.append(live[name])
        elif isinstance(event, Batch):
            last_step = len(actions)
            actions.append(Tick())
        elif isinstance(event, Rollback) and before[event.request].drafts:
            actions[last_step] = Tick(accept=(before[event.request].drafts - event.tokens,))
        elif isinstance(event, Free):
            said = live.pop(event.request)
            actions += [Abort(said.name)] if len(said.tokens) < len(said.prompt) else []
        for name, said in live.items():
            history = script.requests[name]
            said.tokens = max(history.without(history.drafts).tokens, said.tokens, key=len)
    longest = case.options.max_len
    if longest < 2 or not any(isinstance(action, _Said) for action in actions):
        raise Inapplicable("the events start no request that has room for a sampled token")
    played = (each.submit(longest) if isinstance(each, _Said) else each for each in actions)
    return Workload(serving=Serving(max_requests=len(actions)), actions=tuple(played))
